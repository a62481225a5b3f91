//! The instructions of AMX. Stable Rust has no intrinsics for them, and never uses their registers itself.

use std::{
    arch::{
        asm,
        x86_64::{__cpuid, __cpuid_count},
    },
    marker::PhantomData,
    sync::LazyLock,
};

use super::{LINES, MatrixUnit, Register};
use crate::memory::LINE;

/// This thread's tile registers, configured. The first four keep the sums of the slots.
pub struct Amx(PhantomData<*const ()>);

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
struct Config {
    palette: u8,
    reserved: [u8; 15],
    line_bytes: [u16; 16],
    lines: [u8; 16],
}

impl Amx {
    /// Whether the CPU has the unit and Linux lets this process use it. Asking makes every signal's frame 8 KiB larger.
    pub fn is_usable() -> bool {
        static IS_USABLE: LazyLock<bool> = LazyLock::new(|| is_present() && is_permitted());
        *IS_USABLE
    }

    /// `None` unless it [is usable](Self::is_usable). A thread must have only one at a time.
    pub fn start() -> Option<Self> {
        const REGISTERS: usize = 8;
        if !Self::is_usable() {
            return None;
        }
        let mut config = Config { palette: 1, reserved: [0; 15], line_bytes: [0; 16], lines: [0; 16] };
        config.line_bytes[..REGISTERS].fill(LINE as u16);
        config.lines[..REGISTERS].fill(LINES as u8);
        // SAFETY: the unit is usable, and the configuration is one that palette 1 allows.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(nostack, readonly)) };
        Some(Self(PhantomData))
    }
}

fn is_present() -> bool {
    const TILES_AND_INT8: u32 = 0b11 << 24;
    __cpuid(0).eax >= 7 && __cpuid_count(7, 0).edx & TILES_AND_INT8 == TILES_AND_INT8
}

/// Asks Linux to save the tile registers of this process's threads.
fn is_permitted() -> bool {
    const ARCH_PRCTL: isize = 158;
    const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
    const XFEATURE_XTILEDATA: usize = 18;
    let status: isize;
    // SAFETY: this call touches none of the process's memory.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") ARCH_PRCTL => status,
            in("rdi") ARCH_REQ_XCOMP_PERM,
            in("rsi") XFEATURE_XTILEDATA,
            lateout("rcx") _,
            lateout("r11") _,
            options(nostack),
        );
    }
    status == 0
}

impl MatrixUnit for Amx {
    #[inline(always)]
    fn exchange(&mut self, slot: usize, sums: &mut Register, tokens: &Register, weights: &Register) {
        macro_rules! with_registers {
            ($sums:literal, $tokens:literal, $weights:literal) => {
                // SAFETY: `self` proves that the registers are configured, and each goes to or from a `Register`.
                unsafe {
                    asm!(
                        concat!("tileloadd ", $tokens, ", [{tokens} + {line}*1]"),
                        concat!("tileloadd ", $weights, ", [{weights} + {line}*1]"),
                        concat!("tilestored [{sums} + {line}*1], ", $sums),
                        concat!("tilezero ", $sums),
                        concat!("tdpbssd ", $sums, ", ", $tokens, ", ", $weights),
                        sums = in(reg) sums,
                        tokens = in(reg) tokens,
                        weights = in(reg) weights,
                        line = in(reg) LINE,
                        options(nostack, preserves_flags),
                    )
                }
            };
        }
        // Tile registers are not renamed, so a load must not go where the last product still reads.
        match slot {
            0 => with_registers!("tmm0", "tmm4", "tmm5"),
            1 => with_registers!("tmm1", "tmm6", "tmm7"),
            2 => with_registers!("tmm2", "tmm4", "tmm5"),
            _ => with_registers!("tmm3", "tmm6", "tmm7"),
        }
    }
}

impl Drop for Amx {
    fn drop(&mut self) {
        // SAFETY: `self` proves that the unit is usable. Released registers need not be saved when threads switch.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }
}
