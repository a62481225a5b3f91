//! A wrapper that spoils every output before a backend writes it.

use std::{collections::HashSet, sync::Arc};

use moe_core::{Backend, Buffer, CheckedOp, Device, HostMatrix, Op, Replay, Result, Tensor, op::Access};

/// A NaN as f32, and as u32 an index that is out of range without being `NONE`.
const POISON: u32 = 0x7fc0_dead;

pub struct Poisoned(Device);

impl Poisoned {
    pub fn device(inner: &Device) -> Device {
        Arc::new(Self(inner.clone()))
    }
}

/// The tensors whose contents before `ops` cannot matter.
fn overwritten(ops: &[CheckedOp]) -> Vec<Tensor> {
    let mut seen = HashSet::new();
    let first_uses = ops.iter().flat_map(|op| op.operands()).filter(|(tensor, _)| seen.insert(tensor.buffer_id()));
    first_uses.filter(|(_, access)| *access == Access::Write).map(|(tensor, _)| tensor).collect()
}

fn poison(device: &Device, tensors: &[Tensor]) -> Result<()> {
    tensors.iter().try_for_each(|tensor| device.write(tensor, bytemuck::cast_slice(&vec![POISON; tensor.len()])))
}

impl Backend for Poisoned {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn supports(&self, op: &Op) -> bool {
        self.0.supports(op)
    }

    fn alloc(&self, bytes: usize) -> Result<Buffer> {
        self.0.alloc(bytes)
    }

    fn holds_int4(&self) -> bool {
        self.0.holds_int4()
    }

    fn load(&self, matrices: &[HostMatrix]) -> Result<Buffer> {
        self.0.load(matrices)
    }

    fn write(&self, dst: &Tensor, bytes: &[u8]) -> Result<()> {
        self.0.write(dst, bytes)
    }

    fn read(&self, src: &Tensor, bytes: &mut [u8]) -> Result<()> {
        self.0.read(src, bytes)
    }

    fn run(&self, op: &CheckedOp) -> Result<()> {
        poison(&self.0, &overwritten(std::slice::from_ref(op)))?;
        self.0.run(op)
    }

    fn compile(&self, ops: &[CheckedOp]) -> Result<Option<Box<dyn Replay>>> {
        let Some(inner) = self.0.compile(ops)? else { return Ok(None) };
        Ok(Some(Box::new(PoisonedReplay { device: self.0.clone(), outputs: overwritten(ops), inner })))
    }
}

struct PoisonedReplay {
    device: Device,
    outputs: Vec<Tensor>,
    inner: Box<dyn Replay>,
}

impl Replay for PoisonedReplay {
    fn replay(&mut self) -> Result<()> {
        poison(&self.device, &self.outputs)?;
        self.inner.replay()
    }
}
