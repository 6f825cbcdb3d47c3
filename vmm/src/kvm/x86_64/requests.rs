//! The `ioctl` requests that are made on x86-64 alone.

use kvm_bindings::*;
use rustix::ioctl::opcode::{none, read, read_write, write};

use crate::kvm::KVM;

pub const REQUESTS: &[u32] = &[
    read_write::<kvm_msr_list>(KVM, 0x02), // GET_MSR_INDEX_LIST
    read_write::<kvm_cpuid2>(KVM, 0x05),   // GET_SUPPORTED_CPUID
    none(KVM, 0x47),                       // SET_TSS_ADDR
    none(KVM, 0x60),                       // CREATE_IRQCHIP
    read_write::<kvm_irqchip>(KVM, 0x62),  // GET_IRQCHIP
    read::<kvm_irqchip>(KVM, 0x63),        // SET_IRQCHIP
    write::<kvm_clock_data>(KVM, 0x7b),    // SET_CLOCK
    read::<kvm_clock_data>(KVM, 0x7c),     // GET_CLOCK
    read::<kvm_regs>(KVM, 0x81),           // GET_REGS
    write::<kvm_regs>(KVM, 0x82),          // SET_REGS
    read::<kvm_sregs>(KVM, 0x83),          // GET_SREGS
    write::<kvm_sregs>(KVM, 0x84),         // SET_SREGS
    read_write::<kvm_msrs>(KVM, 0x88),     // GET_MSRS
    write::<kvm_msrs>(KVM, 0x89),          // SET_MSRS
    read::<kvm_lapic_state>(KVM, 0x8e),    // GET_LAPIC
    write::<kvm_lapic_state>(KVM, 0x8f),   // SET_LAPIC
    write::<kvm_cpuid2>(KVM, 0x90),        // SET_CPUID2
    read::<kvm_vcpu_events>(KVM, 0x9f),    // GET_VCPU_EVENTS
    write::<kvm_vcpu_events>(KVM, 0xa0),   // SET_VCPU_EVENTS
    read::<kvm_debugregs>(KVM, 0xa1),      // GET_DEBUGREGS
    write::<kvm_debugregs>(KVM, 0xa2),     // SET_DEBUGREGS
    none(KVM, 0xa2),                       // SET_TSC_KHZ
    none(KVM, 0xa3),                       // GET_TSC_KHZ
    read::<kvm_xsave>(KVM, 0xa4),          // GET_XSAVE
    write::<kvm_xsave>(KVM, 0xa5),         // SET_XSAVE
    read::<kvm_xcrs>(KVM, 0xa6),           // GET_XCRS
    write::<kvm_xcrs>(KVM, 0xa7),          // SET_XCRS
    none(KVM, 0xad),                       // KVMCLOCK_CTRL
    PRE_FAULT_MEMORY,
];

pub const PRE_FAULT_MEMORY: u32 = read_write::<kvm_pre_fault_memory>(KVM, 0xd5);
