//! The backends that this build has. No other module names one.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(feature = "vulkan")]
mod vulkan;

use std::{env, thread::available_parallelism};

use moe_backend_cpu::{Cpu, Isa};
use moe_core::{Device, Error, Reference, Result};

/// Where a model runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum BackendKind {
    /// The fastest that is verified and present
    Auto,
    /// Tuned kernels for the processor
    Cpu,
    /// NVIDIA GPUs
    Cuda,
    /// Any GPU
    Vulkan,
    /// Plain ndarray code that defines the right answers; very slow
    Reference,
}

/// An open backend, and what suits it.
pub(crate) struct OpenBackend {
    pub device: Device,
    /// The most tokens in one forward pass, unless the user says otherwise.
    pub step_tokens: usize,
    /// Whether it computes from the host's memory, rather than from a copy in its own.
    pub uses_host_memory: bool,
    /// What is free of its own memory, if it has any and tells.
    pub free_memory: Option<u64>,
}

/// Which of a backend's GPUs to open.
#[derive(Debug, Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA's GPUs are taken in turn"))]
pub(crate) enum Gpu {
    /// The ranks on a machine take its GPUs in turn, and this is the number of one of those ranks.
    InTurn(usize),
    /// The one that the user has named.
    Numbered(usize),
}

#[cfg(feature = "vulkan")]
impl Gpu {
    fn number(self) -> Option<usize> {
        match self {
            Self::InTurn(_) => None,
            Self::Numbered(number) => Some(number),
        }
    }
}

impl BackendKind {
    #[cfg_attr(not(any(feature = "cuda", feature = "vulkan")), expect(clippy::only_used_in_recursion))]
    pub(crate) fn open(self, threads: usize, gpu: Gpu) -> Result<OpenBackend> {
        let on_host = |device| OpenBackend { device, step_tokens: 512, uses_host_memory: true, free_memory: None };
        match self {
            #[cfg(feature = "cuda")]
            Self::Auto if cuda::is_first_gpu_usable() == Some(true) => cuda::open(gpu),
            // Only NVIDIA's Vulkan driver is verified, so no other machine pays for loading one.
            #[cfg(all(feature = "cuda", feature = "vulkan"))]
            Self::Auto
                if cuda::is_first_gpu_usable().is_some()
                    && let Some(index) = vulkan::verified_gpu() =>
            {
                vulkan::open(gpu.number().or(Some(index)))
            }
            Self::Auto => Self::Cpu.open(threads, gpu),
            Self::Cpu => Ok(on_host(Cpu::device(threads)?)),
            Self::Reference => Ok(on_host(Reference::device())),
            #[cfg(feature = "cuda")]
            Self::Cuda => cuda::open(gpu),
            #[cfg(feature = "vulkan")]
            Self::Vulkan => vulkan::open(gpu.number().or(vulkan::chosen_gpu()?)),
            #[allow(unreachable_patterns, reason = "it is reached only if a feature is off")]
            other => Err(Error::Device(format!("this build lacks the Cargo feature `{other:?}`").to_lowercase())),
        }
    }
}

/// A device, or a backend's reason for having none.
#[derive(Debug, Clone)]
pub struct FoundDevice {
    /// The backend that would run on the device.
    pub backend: BackendKind,
    /// The device's place among the GPUs of its backend.
    pub index: Option<usize>,
    /// The device's name and abilities.
    pub description: Option<String>,
    /// The bytes of the device's memory.
    pub memory: Option<u64>,
    /// Why the device, or the whole backend, cannot be used.
    pub problem: Option<String>,
}

#[cfg(any(feature = "cuda", feature = "vulkan"))]
impl FoundDevice {
    fn none(backend: BackendKind, problem: impl ToString) -> Self {
        Self { backend, index: None, description: None, memory: None, problem: Some(problem.to_string()) }
    }
}

/// The devices of every backend in this build.
pub fn devices() -> Vec<FoundDevice> {
    let by_backend = [
        vec![cpu()],
        #[cfg(feature = "cuda")]
        cuda::devices(),
        #[cfg(feature = "vulkan")]
        vulkan::devices(),
    ];
    by_backend.concat()
}

fn cpu() -> FoundDevice {
    let mut system = sysinfo::System::new();
    system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
    system.refresh_memory();
    let name = system.cpus().first().map_or(env::consts::ARCH, |cpu| cpu.brand().trim());
    let threads = available_parallelism().map_or(1, usize::from);
    let isa = Isa::chosen();
    FoundDevice {
        backend: BackendKind::Cpu,
        index: None,
        description: Some(isa.as_ref().map_or(name.into(), |isa| format!("{name} ({isa}, {threads} threads)"))),
        memory: Some(system.total_memory()),
        problem: isa.err().map(|error| error.to_string()),
    }
}
