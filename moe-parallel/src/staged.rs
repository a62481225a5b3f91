//! The [`Fabric`] of any backend: through host memory and the [`Network`].

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use moe_core::{Arrival, Device, Fabric, Parcel, Result, Tensor};

use crate::{Loan, Messages, Network};

/// Takes the memory out of a tensor, if it is the host's.
type Lend = fn(&Tensor) -> Option<Loan>;

/// Copies tensors to the host, exchanges them there and copies them back.
pub struct Staged {
    device: Device,
    network: Arc<dyn Network>,
    lend: Lend,
    /// The memory of the last exchange, which spares the next one its page faults.
    spare: Arc<Mutex<[Vec<u32>; 2]>>,
}

impl Staged {
    /// For the tensors of `device`.
    pub fn new(device: Device, network: Arc<dyn Network>) -> Self {
        Self { device, network, lend: |_| None, spare: Arc::default() }
    }

    /// The same, without copying the tensors whose memory `lend` gives, as the CPU backend's `Cpu::lend` does.
    pub fn borrowing(self, lend: Lend) -> Self {
        Self { lend, ..self }
    }
}

/// Borrows the tensors of some parcels, or else lays them end to end in `words`, each as far as a parcel reaches into
/// it. Returns the places of those that must be copied.
fn lay_out(parcels: &[Parcel], mut words: Vec<u32>, lend: Lend) -> (Vec<(Tensor, Range<usize>)>, Messages) {
    let parcels = || parcels.iter().filter(|parcel| !parcel.values().is_empty());
    let mut reaches = BTreeMap::new();
    for parcel in parcels() {
        let (_, reach) = reaches.entry(parcel.tensor().buffer_id()).or_insert((parcel.tensor(), 0));
        *reach = parcel.values().end.max(*reach);
    }
    let (mut copied, mut lent, mut starts, mut end) = (Vec::new(), Vec::new(), BTreeMap::new(), 0);
    for (id, (tensor, reach)) in reaches {
        if let Some(loan) = lend(tensor) {
            lent.push((id, loan));
        } else {
            starts.insert(id, end);
            copied.push((tensor.clone(), end..end + reach));
            end += reach;
        }
    }
    words.resize(words.len().max(end), 0);
    end = words.len();
    for (id, loan) in &mut lent {
        starts.insert(*id, end);
        end += (**loan).as_mut().len();
    }
    let place = |parcel: &Parcel| {
        let start = starts[&parcel.tensor().buffer_id()];
        (parcel.rank(), start + parcel.values().start..start + parcel.values().end)
    };
    let loans = lent.into_iter().map(|(_, loan)| loan).collect();
    (copied, Messages { words, loans, places: parcels().map(place).collect() })
}

impl Fabric for Staged {
    fn start(&self, sends: &[Parcel], receives: &[Parcel]) -> Result<Arrival> {
        let [out, into] = std::mem::take(&mut *self.spare.lock().unwrap_or_else(PoisonError::into_inner));
        let ((sources, mut out), (targets, into)) =
            (lay_out(sends, out, self.lend), lay_out(receives, into, self.lend));
        for (tensor, place) in sources {
            self.device.read(&tensor, bytemuck::cast_slice_mut(&mut out.words[place]))?;
        }
        let (completion, device, spare) = (self.network.start(out, into)?, self.device.clone(), self.spare.clone());
        Ok(Box::new(move || {
            let words = completion()?;
            for (tensor, place) in targets {
                device.write(&tensor, bytemuck::cast_slice(&words[1][place]))?;
            }
            *spare.lock().unwrap_or_else(PoisonError::into_inner) = words;
            Ok(())
        }))
    }
}
