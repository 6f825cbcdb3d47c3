//! Safe calls to Hypervisor.framework. All of this back end's unsafe code is here.

#![expect(unsafe_code, reason = "a C interface")]

use std::ffi::c_void;
use std::io;
use std::mem::transmute;
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;

use applevisor_sys::*;
use devices::Memory;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::error::During;
use crate::{Error, arch};

unsafe extern "C" {
    /// The host's counter. A guest's is this, less its vCPU's offset.
    pub safe fn mach_absolute_time() -> u64;

    static mach_task_self_: u32;

    /// From `mach/mach_vm.h`. It moves `address` and `size` to the VM region that holds `address`, or to the next.
    fn mach_vm_region(
        task: u32,
        address: *mut u64,
        size: *mut u64,
        flavor: i32,
        info: *mut i32,
        info_count: *mut u32,
        object_name: *mut u32,
    ) -> i32;
}

/// Where this process's VM region that holds `address` ends.
fn end_of_vm_region(address: u64) -> io::Result<u64> {
    const VM_REGION_BASIC_INFO_64: i32 = 9;
    let (mut start, mut size, mut info, mut object) = (address, 0, [0; 9], 0);
    let mut count = info.len() as u32;
    // SAFETY: `info` has the `count` words that this flavour writes, and the rest are single numbers.
    let status = unsafe {
        let (task, info) = (mach_task_self_, info.as_mut_ptr());
        mach_vm_region(task, &mut start, &mut size, VM_REGION_BASIC_INFO_64, info, &mut count, &mut object)
    };
    if status != 0 || start > address {
        return Err(io::Error::other(format!("nothing is mapped at {address:#x}")));
    }
    Ok(start + size)
}

fn check(status: hv_return_t) -> io::Result<()> {
    let failure = || io::Error::other(format!("Hypervisor.framework answered {status:#x}"));
    (status == 0).then_some(()).ok_or_else(failure)
}

/// The value that `call` writes.
fn fetch<T: Default>(call: impl FnOnce(*mut T) -> hv_return_t) -> io::Result<T> {
    let mut value = T::default();
    check(call(&mut value)).map(|()| value)
}

/// One of the framework's reference-counted objects.
struct Object(NonNull<c_void>);

impl Object {
    fn new(made: *mut c_void) -> io::Result<Self> {
        NonNull::new(made).map(Self).ok_or_else(|| io::Error::other("Hypervisor.framework made no object"))
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: we hold its one reference.
        unsafe { os_release(self.0.as_ptr()) }
    }
}

/// What a new vCPU's feature registers say. It takes no machine, and no entitlement.
pub fn features(registers: &[hv_feature_reg_t]) -> io::Result<Vec<u64>> {
    // SAFETY: the configuration is live, and each call writes one number.
    unsafe {
        let config = Object::new(hv_vcpu_config_create())?;
        let read =
            |register: &_| fetch(|value| hv_vcpu_config_get_feature_reg(config.0.as_ptr(), *register, value));
        registers.iter().map(read).collect()
    }
}

/// This process's one machine, with its GIC.
#[derive(Debug)]
pub struct Machine {
    memory: Option<Memory>,
}

impl Machine {
    /// A machine with room for this much memory, and none yet.
    pub fn new(memory_mib: u32) -> Result<Self, Error> {
        let ends = arch::ram_ranges(u64::from(memory_mib) << 20).map(|(start, len)| start + len);
        let last_address = ends.max().unwrap_or(1) - 1;
        // SAFETY: the configuration is live, and each query writes one number.
        let status = unsafe {
            let configure = || {
                let config = Object::new(hv_vm_config_create())?;
                if last_address >> fetch(|bits| hv_vm_config_get_default_ipa_size(bits))? != 0 {
                    let most = fetch(|bits| hv_vm_config_get_max_ipa_size(bits))?;
                    check(hv_vm_config_set_ipa_size(config.0.as_ptr(), most))?;
                }
                io::Result::Ok(config)
            };
            hv_vm_create(configure().during("describe the machine")?.0.as_ptr())
        };
        if status == hv_error_t::HV_DENIED as hv_return_t {
            return Err(Error::HvfDenied);
        }
        if status == hv_error_t::HV_NO_RESOURCES as hv_return_t {
            let reason = "macOS has no room for another, and allows about 128 at once";
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, reason)).during("create a machine");
        }
        check(status).during("create a machine")?;
        let machine = Self { memory: None };
        // SAFETY: the configuration is live. The GIC comes after the machine and before any vCPU, as it must.
        let create_gic = || unsafe {
            let config = Object::new(hv_gic_config_create())?;
            check(hv_gic_config_set_distributor_base(config.0.as_ptr(), arch::DISTRIBUTOR))?;
            check(hv_gic_config_set_redistributor_base(config.0.as_ptr(), arch::REDISTRIBUTORS))?;
            check(hv_gic_create(config.0.as_ptr()))
        };
        create_gic().during("create the interrupt controller").map(|()| machine)
    }

    /// Gives the guest its memory. Each call of `hv_vm_map` must stay within one VM region, and restored
    /// memory has one for each piece of a file and for each gap between those.
    pub fn map(&mut self, memory: &Memory) -> io::Result<()> {
        const ACCESS: hv_memory_flags_t = HV_MEMORY_READ | HV_MEMORY_WRITE | HV_MEMORY_EXEC;
        for region in self.memory.insert(memory.clone()).iter() {
            let (base, mut mapped) = (region.as_ptr() as u64, 0);
            while mapped < region.len() {
                let end = region.len().min(end_of_vm_region(base + mapped)? - base);
                let (host, guest) =
                    (region.as_ptr().wrapping_add(mapped as usize), region.start_addr().0 + mapped);
                // SAFETY: the machine holds `memory`, so it stays mapped while a guest can run.
                check(unsafe { hv_vm_map(host.cast(), guest, (end - mapped) as usize, ACCESS) })?;
                mapped = end;
            }
        }
        Ok(())
    }

    /// For an interrupt that is triggered by an edge, one call is a whole edge.
    pub fn raise(&self, interrupt: u32) -> io::Result<()> {
        // SAFETY: it takes only numbers.
        check(unsafe { hv_gic_set_spi(interrupt, true) })
    }

    /// All of the GIC but each vCPU's interface, in the framework's own versioned format. No vCPU may be running.
    pub fn gic(&self) -> io::Result<Vec<u8>> {
        // SAFETY: the state is live, and the buffer has the size that it asked for.
        unsafe {
            let state = Object::new(hv_gic_state_create())?;
            let mut bytes = vec![0; fetch(|len| hv_gic_state_get_size(state.0.as_ptr(), len))?];
            check(hv_gic_state_get_data(state.0.as_ptr(), bytes.as_mut_ptr().cast())).map(|()| bytes)
        }
    }

    /// Restores the GIC. The machine must have all its vCPUs, and none may have run.
    pub fn set_gic(&self, bytes: &[u8]) -> io::Result<()> {
        // SAFETY: it reads only those bytes.
        check(unsafe { hv_gic_set_state(bytes.as_ptr().cast(), bytes.len()) })
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // SAFETY: each vCPU holds the machine, so all are gone.
        unsafe { hv_vm_destroy() };
    }
}

/// A register of at most 64 bits.
#[derive(Debug, Clone, Copy)]
pub enum Register {
    /// `x0` to `x30`.
    X(u32),
    Core(hv_reg_t),
    System(hv_sys_reg_t),
    /// A debug register, numbered from 0 to 63: the value and control registers of 16 breakpoints and 16 watchpoints.
    Debug(u32),
    Interface(hv_gic_icc_reg_t),
}

impl Register {
    fn resolved(self) -> Self {
        // SAFETY: each enumeration has a variant for each of these numbers.
        unsafe {
            match self {
                Self::X(number @ 0..31) => Self::Core(transmute::<u32, hv_reg_t>(number)),
                Self::Debug(number @ 0..64) => {
                    Self::System(transmute::<u32, hv_sys_reg_t>(0x8004 + number / 4 * 8 + number % 4))
                }
                other => other,
            }
        }
    }
}

/// Why [`Cpu::run`] returned.
pub enum Stop {
    Cancelled,
    Exception { syndrome: u64, address: u64 },
    Other(u32),
}

/// A vCPU. Its pointer keeps it on the thread that made it, as the framework demands.
pub struct Cpu {
    pub id: hv_vcpu_t,
    exit: *const hv_vcpu_exit_t,
    _machine: Arc<Machine>,
}

/// Ends the current or next run of a vCPU, from any thread. It only fails if that vCPU is gone.
pub fn cancel(id: hv_vcpu_t) {
    // SAFETY: it reads one ID.
    unsafe { hv_vcpus_exit(&id, 1) };
}

impl Cpu {
    pub fn new(machine: Arc<Machine>) -> io::Result<Self> {
        let mut exit = null();
        // SAFETY: it writes an ID and a pointer. With no configuration it uses the default.
        let id = fetch(|id| unsafe { hv_vcpu_create(id, &mut exit, null_mut()) })?;
        Ok(Self { id, exit, _machine: machine })
    }

    pub fn run(&mut self) -> io::Result<Stop> {
        // SAFETY: the record lives as long as the vCPU, and changes only during a run. Its reason is read as a
        // number, in case a later system has more.
        let (reason, exception) = unsafe {
            check(hv_vcpu_run(self.id))?;
            ((&raw const (*self.exit).reason).cast::<u32>().read(), &(*self.exit).exception)
        };
        Ok(match reason {
            0 => Stop::Cancelled,
            1 => Stop::Exception { syndrome: exception.syndrome, address: exception.physical_address },
            other => Stop::Other(other),
        })
    }

    pub fn get(&self, register: Register) -> io::Result<u64> {
        // SAFETY: each call writes one number.
        fetch(|value| unsafe {
            match register.resolved() {
                Register::Core(register) => hv_vcpu_get_reg(self.id, register, value),
                Register::System(register) => hv_vcpu_get_sys_reg(self.id, register, value),
                Register::Interface(register) => hv_gic_get_icc_reg(self.id, register, value),
                Register::X(_) | Register::Debug(_) => hv_error_t::HV_BAD_ARGUMENT as hv_return_t,
            }
        })
    }

    pub fn set(&self, register: Register, value: u64) -> io::Result<()> {
        // SAFETY: each call takes only numbers.
        check(unsafe {
            match register.resolved() {
                Register::Core(register) => hv_vcpu_set_reg(self.id, register, value),
                Register::System(register) => hv_vcpu_set_sys_reg(self.id, register, value),
                Register::Interface(register) => hv_gic_set_icc_reg(self.id, register, value),
                Register::X(_) | Register::Debug(_) => hv_error_t::HV_BAD_ARGUMENT as hv_return_t,
            }
        })
    }

    /// `q0` to `q31`.
    pub fn vectors(&self) -> io::Result<Vec<u128>> {
        let read = |number| {
            // SAFETY: the enumeration has these 32 variants, and each call writes 16 aligned bytes.
            fetch(|value| unsafe {
                hv_vcpu_get_simd_fp_reg(self.id, transmute::<u32, hv_simd_fp_reg_t>(number), value)
            })
        };
        (0..32).map(read).collect()
    }

    pub fn set_vectors(&self, values: &[u128]) -> io::Result<()> {
        (0..32u64).zip(values).try_for_each(|(number, value)| {
            let status: u64;
            // SAFETY: this is an ordinary C call. Rust would pass a `u128` in two integer registers, but the
            // function takes a vector, in `q0`.
            unsafe {
                std::arch::asm!(
                    "ldr q0, [{value}]",
                    "blr {function}",
                    value = in(reg) value,
                    function = in(reg) hv_vcpu_set_simd_fp_reg as *const (),
                    inlateout("x0") self.id => status,
                    in("x1") number,
                    clobber_abi("C"),
                );
            }
            check(status as hv_return_t)
        })
    }

    pub fn set_counter_offset(&self, offset: u64) -> io::Result<()> {
        // SAFETY: it takes only numbers.
        check(unsafe { hv_vcpu_set_vtimer_offset(self.id, offset) })
    }

    /// Lets the virtual timer fire. This mask is the framework's, apart from the one in `CNTV_CTL_EL0`.
    pub fn unmask_timer(&self) -> io::Result<()> {
        // SAFETY: it takes only numbers.
        check(unsafe { hv_vcpu_set_vtimer_mask(self.id, false) })
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        // SAFETY: this is its own thread, and nothing uses its record of exits after this.
        unsafe { hv_vcpu_destroy(self.id) };
    }
}
