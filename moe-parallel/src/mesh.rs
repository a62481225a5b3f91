//! How a job's ranks divide a model.

use std::{fmt, ops::Range, str::FromStr};

use moe_core::{Error, Result};

/// Part `index` of `len` things that are cut into `parts` runs. The first runs are the longer ones.
pub fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}

/// The three axes of a job. Their product is its number of ranks.
///
/// Ranks count through the slices of a shard first, then the shards of a stage, then the stages, so that those that
/// talk most are neighbours.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mesh {
    /// Runs of consecutive layers.
    pub stages: usize,
    /// The *shards* that a layer's routed experts are dealt to.
    pub experts: usize,
    /// The *slices* that each expert's hidden units are cut into.
    pub tensor: usize,
}

impl Mesh {
    /// All ranks.
    pub fn ranks(self) -> usize {
        self.stages * self.team()
    }

    /// The ranks in one stage.
    pub fn team(self) -> usize {
        self.experts * self.tensor
    }

    /// A rank's stage, shard and slice.
    pub fn place(self, rank: usize) -> [usize; 3] {
        [rank / self.team(), rank % self.team() / self.tensor, rank % self.tensor]
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "experts={},tensor={},stages={}", self.experts, self.tensor, self.stages)
    }
}

/// A mesh as users write it, such as `tensor=2,stages=4`. Unless it is given, `experts` takes the ranks that are left.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Axes {
    stages: Option<u16>,
    experts: Option<u16>,
    tensor: Option<u16>,
}

impl Axes {
    /// The mesh of a job of `ranks` ranks.
    pub fn over(self, ranks: usize) -> Result<Mesh> {
        let [stages, tensor] = [self.stages, self.tensor].map(|size| size.map_or(1, usize::from));
        let mesh =
            Mesh { stages, tensor, experts: self.experts.map_or((ranks / (stages * tensor)).max(1), usize::from) };
        if mesh.ranks() == ranks {
            return Ok(mesh);
        }
        let needed = if self.experts.is_some() { "" } else { "a multiple of " };
        let count = if self.experts.is_some() { mesh.ranks() } else { stages * tensor };
        Err(Error::setting("mesh", format!("it needs {needed}{count} ranks, but there are {ranks}")))
    }
}

impl FromStr for Axes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut axes = Self::default();
        for part in text.split(',') {
            let (name, size) = part.split_once('=').unwrap_or((part, ""));
            let axis = match name.trim() {
                "experts" => &mut axes.experts,
                "tensor" => &mut axes.tensor,
                "stages" => &mut axes.stages,
                other => return Err(format!("`{other}` is no axis; write a mesh as experts=4,tensor=2,stages=2")),
            };
            let size = size.trim().parse().ok().filter(|&size| size > 0);
            if axis.replace(size.ok_or(format!("`{name}` needs a size from 1 to 65535, as in {name}=2"))?).is_some() {
                return Err(format!("`{name}` is given twice"));
            }
        }
        Ok(axes)
    }
}
