//! The [`Fabric`] of any backend: through host memory and the [`Network`].

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use moe_core::{Arrival, Device, Fabric, Parcel, Result, Tensor};

use crate::{Messages, Network};

/// Copies tensors to the host, exchanges them there and copies them back.
pub struct Staged {
    device: Device,
    network: Arc<dyn Network>,
    /// The memory of the last exchange, which spares the next one its page faults.
    spare: Arc<Mutex<[Vec<u32>; 2]>>,
}

impl Staged {
    /// For the tensors of `device`.
    pub fn new(device: Device, network: Arc<dyn Network>) -> Self {
        Self { device, network, spare: Arc::default() }
    }
}

/// Lays the tensors of some parcels end to end in `words`, each as far as a parcel reaches into it.
fn lay_out(parcels: &[Parcel], mut words: Vec<u32>) -> (Vec<(Tensor, Range<usize>)>, Messages) {
    let parcels = || parcels.iter().filter(|parcel| !parcel.values().is_empty());
    let (mut tensors, mut places, mut end) = (Vec::<(Tensor, Range<usize>)>::new(), Vec::new(), 0);
    for parcel in parcels() {
        let is_same = |tensor: &Tensor| tensor.buffer_id() == parcel.tensor().buffer_id();
        let start = tensors.iter().rfind(|(tensor, _)| is_same(tensor)).map(|(_, place)| place.start);
        let start = start.unwrap_or_else(|| {
            let reaches = parcels().filter(|other| is_same(other.tensor())).map(|other| other.values().end);
            let start = end;
            end += reaches.max().unwrap_or(0);
            tensors.push((parcel.tensor().clone(), start..end));
            start
        });
        places.push((parcel.rank(), start + parcel.values().start..start + parcel.values().end));
    }
    words.resize(words.len().max(end), 0);
    (tensors, Messages { words, places })
}

impl Fabric for Staged {
    fn start(&self, sends: &[Parcel], receives: &[Parcel]) -> Result<Arrival> {
        let [out, into] = std::mem::take(&mut *self.spare.lock().unwrap_or_else(PoisonError::into_inner));
        let ((sources, mut out), (targets, into)) = (lay_out(sends, out), lay_out(receives, into));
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
