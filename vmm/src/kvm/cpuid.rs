//! The processor that a guest sees: the host's features, in one package of single-threaded cores.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
const PERFORMANCE_COUNTERS: u32 = 0xa;
const TOPOLOGY: [u32; 2] = [0xb, 0x1f];
const AMD_FEATURES: u32 = 0x8000_0001;
const AMD_SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;

const ECX_TSC_DEADLINE: u32 = 1 << 24;
const ECX_HYPERVISOR: u32 = 1 << 31;
const EDX_MULTI_CORE: u32 = 1 << 28;
const AMD_ECX_SVM: u32 = 1 << 2;
const ECX_VMX: u32 = 1 << 5;

/// Fits what KVM supports to vCPU `index` of `count`.
pub fn for_vcpu(supported: &[kvm_cpuid_entry2], index: u8, count: u8) -> Vec<kvm_cpuid_entry2> {
    let (id, count) = (u32::from(index), u32::from(count));
    let core_bits = count.next_power_of_two().ilog2();
    let mut leaves = Vec::new();
    for mut leaf in supported.iter().copied() {
        match leaf.function {
            // Nested virtualisation is a large part of KVM that a hostile guest has no need to reach.
            FEATURES => {
                leaf.ebx = leaf.ebx & 0xffff | 1 << core_bits << 16 | id << 24;
                leaf.ecx = leaf.ecx & !ECX_VMX | ECX_TSC_DEADLINE | ECX_HYPERVISOR;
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

#[cfg(test)]
mod tests {
    use super::*;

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
