//! The processor that a guest sees: the host's features, in one package of single-threaded cores.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
const MORE_FEATURES: u32 = 7;
const PERFORMANCE_COUNTERS: u32 = 0xa;
const XSAVE_STATE: u32 = 0xd;
const AMX_TILES: u32 = 0x1d;
const AMX_LIMITS: u32 = 0x1e;
const TOPOLOGY: [u32; 2] = [0xb, 0x1f];
const AMD_FEATURES: u32 = 0x8000_0001;
const POWER_MANAGEMENT: u32 = 0x8000_0007;
const AMD_SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;
const AMD_PERFORMANCE_COUNTERS: u32 = 0x8000_0022;

const ECX_TSC_DEADLINE: u32 = 1 << 24;
const ECX_HYPERVISOR: u32 = 1 << 31;
const EDX_MULTI_CORE: u32 = 1 << 28;
const AMD_ECX_SVM: u32 = 1 << 2;
const ECX_PERFORMANCE_CAPABILITIES: u32 = 1 << 15;
const ECX_VMX: u32 = 1 << 5;
const ECX_WAITPKG: u32 = 1 << 5;
const EDX_INVARIANT_TSC: u32 = 1 << 8;

/// The counters of the core, the northbridge and the last-level cache.
const AMD_ECX_PERFORMANCE_COUNTERS: u32 = 1 << 23 | 1 << 24 | 1 << 28;

/// BF16, TILE and INT8 in sub-leaf 0 of [`MORE_FEATURES`], and FP16 and COMPLEX in sub-leaf 1.
const EDX_AMX: u32 = 1 << 22 | 1 << 24 | 1 << 25;
const EAX_AMX_FP16: u32 = 1 << 21;
const EDX_AMX_COMPLEX: u32 = 1 << 8;

/// AMX's two components of XSAVE state. Each number is a bit in sub-leaf 0, and a sub-leaf of its own.
const TILE_CONFIG: u32 = 17;
const TILE_DATA: u32 = 18;

/// Extended feature disable, which only AMX uses.
const EAX_XFD: u32 = 1 << 4;

/// The leaves and sub-leaves that list features, and which of EAX, EBX, ECX and EDX do.
const FEATURE_WORDS: [(u32, u32, &[usize]); 9] = [
    (FEATURES, 0, &[2, 3]),
    (7, 0, &[1, 2, 3]),
    (7, 1, &[0, 3]),
    (7, 2, &[3]),
    (0xd, 0, &[0, 3]),
    (0xd, 1, &[0]),
    (0x4000_0001, 0, &[0]),
    (AMD_FEATURES, 0, &[2, 3]),
    (AMD_SIZES, 0, &[1]),
];

/// Why a guest that was saved with the CPUID `saved` cannot be restored with `offered`, or `None` if it can.
pub fn incompatibility(saved: &[kvm_cpuid_entry2], offered: &[kvm_cpuid_entry2]) -> Option<String> {
    let words = |leaves: &[kvm_cpuid_entry2], function, index| {
        let leaf = leaves.iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
        leaf.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
    };
    if words(saved, 0, 0)[1..] != words(offered, 0, 0)[1..] {
        return Some("it was saved on another maker's processor".into());
    }
    // Linux marks absent pages with bits that only a narrower address leaves unused.
    let address_bits = |leaves| words(leaves, AMD_SIZES, 0)[0] & 0xff;
    if address_bits(saved) != address_bits(offered) {
        return Some("it was saved on a processor with physical addresses of another width".into());
    }

    FEATURE_WORDS.iter().find_map(|(function, index, registers)| {
        let [saved, offered] = [saved, offered].map(|leaves| words(leaves, *function, *index));
        let register = *registers.iter().find(|register| saved[**register] & !offered[**register] != 0)?;
        let bit = (saved[register] & !offered[register]).trailing_zeros();
        let name = ["EAX", "EBX", "ECX", "EDX"][register];
        Some(format!(
            "this processor lacks a feature that it uses (CPUID {function:#x}.{index}, {name} bit {bit})"
        ))
    })
}

/// Adapts the CPUID leaves that KVM supports for vCPU `index` of `count`.
pub fn for_vcpu(supported: &[kvm_cpuid_entry2], index: u8, count: u8) -> Vec<kvm_cpuid_entry2> {
    let (id, count) = (u32::from(index), u32::from(count));
    let core_bits = count.next_power_of_two().ilog2();
    let mut leaves = Vec::new();
    for mut leaf in supported.iter().copied() {
        match leaf.function {
            // Nested virtualisation is a large part of KVM that a hostile guest has no need to reach.
            FEATURES => {
                leaf.ebx = leaf.ebx & 0xffff | 1 << core_bits << 16 | id << 24;
                leaf.ecx =
                    leaf.ecx & !(ECX_VMX | ECX_PERFORMANCE_CAPABILITIES) | ECX_TSC_DEADLINE | ECX_HYPERVISOR;
                leaf.edx |= EDX_MULTI_CORE;
            }
            AMD_FEATURES => leaf.ecx &= !AMD_ECX_SVM,
            INTEL_CACHES | AMD_CACHES if leaf.eax != 0 => {
                let level = leaf.eax >> 5 & 7;
                let sharers = if level >= 3 { count } else { 1 };
                let cores = if leaf.function == INTEL_CACHES { count } else { 1 };
                leaf.eax = leaf.eax & 0x3fff | (sharers - 1) << 14 | (cores - 1) << 26;
            }
            PERFORMANCE_COUNTERS => [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = [0; 4],
            AMD_SIZES => leaf.ecx = core_bits << 12 | (count - 1),
            AMD_TOPOLOGY => [leaf.eax, leaf.ebx, leaf.ecx] = [id, id, 0],
            function if TOPOLOGY.contains(&function) => {
                if leaf.index == 0 {
                    // Each level gives the bits of the ID it spans, its processors, and its type.
                    let levels = [(0, 1, 1), (core_bits, count, 2), (0, 0, 0)];
                    leaves.extend(levels.into_iter().zip(0..).map(|((eax, ebx, kind), index)| {
                        kvm_cpuid_entry2 {
                            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                            ecx: kind << 8 | index,
                            edx: id,
                            index,
                            eax,
                            ebx,
                            ..leaf
                        }
                    }));
                }
                continue;
            }
            _ => {}
        }
        leaves.push(leaf);
    }
    leaves
}

/// Removes features that KVM lists, but that a new guest must not use.
///
/// - AMX needs a permission from `arch_prctl`, and more state than a snapshot holds. Linux 5.17 to 6.3
///   list half of it without that permission.
/// - Snapshots do not hold the state of WAITPKG, or of AMD's performance counters.
/// - KVM lists an invariant TSC even when the host has found its own unstable. The guest would then
///   prefer that to kvmclock.
pub fn hide_unsupported(leaves: &mut [kvm_cpuid_entry2], has_stable_tsc: bool) {
    for leaf in leaves {
        match (leaf.function, leaf.index) {
            (MORE_FEATURES, 0) => {
                leaf.ecx &= !ECX_WAITPKG;
                leaf.edx &= !EDX_AMX;
            }
            (MORE_FEATURES, 1) => {
                leaf.eax &= !EAX_AMX_FP16;
                leaf.edx &= !EDX_AMX_COMPLEX;
            }
            (XSAVE_STATE, 0) => leaf.eax &= !(1 << TILE_CONFIG | 1 << TILE_DATA),
            (XSAVE_STATE, 1) => leaf.eax &= !EAX_XFD,
            (XSAVE_STATE, TILE_CONFIG | TILE_DATA)
            | (AMX_TILES | AMX_LIMITS | AMD_PERFORMANCE_COUNTERS, _) => {
                [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = [0; 4];
            }
            (AMD_FEATURES, _) => leaf.ecx &= !AMD_ECX_PERFORMANCE_COUNTERS,
            (POWER_MANAGEMENT, _) if !has_stable_tsc => leaf.edx &= !EDX_INVARIANT_TSC,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_guest_is_denied_amx_waitpkg_counters_and_an_unstable_tsc() {
        let hidden = |function, index, has_stable_tsc| {
            let [eax, ebx, ecx, edx] = [!0; 4];
            let mut leaves = [kvm_cpuid_entry2 { function, index, eax, ebx, ecx, edx, ..Default::default() }];
            hide_unsupported(&mut leaves, has_stable_tsc);
            [!leaves[0].eax, !leaves[0].ebx, !leaves[0].ecx, !leaves[0].edx]
        };
        assert_eq!(hidden(7, 0, true), [0, 0, 0x20, 0x0340_0000]);
        assert_eq!(hidden(0xd, 0, true), [0x6_0000, 0, 0, 0]);
        assert_eq!([hidden(0xd, 2, true), hidden(0xd, 18, true)], [[0; 4], [!0; 4]]);
        assert_eq!(hidden(0x8000_0001, 0, true), [0, 0, 0x1180_0000, 0]);
        assert_eq!(hidden(0x8000_0022, 0, true), [!0; 4]);
        assert_eq!([hidden(0x8000_0007, 0, true), hidden(0x8000_0007, 0, false)], [[0; 4], [0, 0, 0, 0x100]]);
    }

    #[test]
    fn a_guest_can_move_to_a_processor_with_more_features_but_not_fewer() {
        let with = |ebx| [kvm_cpuid_entry2 { function: 7, ebx, ..Default::default() }];
        assert_eq!(incompatibility(&with(0b001), &with(0b101)), None);
        assert!(incompatibility(&with(0b101), &with(0b011)).unwrap().ends_with("(CPUID 0x7.0, EBX bit 2)"));
        assert!(
            incompatibility(&[kvm_cpuid_entry2 { ebx: 1, ..Default::default() }], &[])
                .unwrap()
                .contains("maker")
        );
    }

    #[test]
    fn a_vcpu_sees_its_own_place_and_not_the_hosts() {
        let host = |function| kvm_cpuid_entry2 {
            function,
            eax: !0,
            ebx: !0,
            ecx: !0,
            edx: !0,
            ..Default::default()
        };
        let leaves = for_vcpu(&[host(FEATURES), host(0xb)], 2, 3);
        assert_eq!(leaves[0].ebx, 0x0204_ffff);
        assert_eq!(leaves[0].ecx & ECX_VMX, 0);
        let levels: Vec<_> =
            leaves[1..].iter().map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]).collect();
        assert_eq!(levels, [[0, 1, 0x100, 2], [2, 3, 0x201, 2], [0, 0, 2, 2]]);
    }
}
