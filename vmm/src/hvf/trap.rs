//! What a guest did to trap, from its syndrome (the Arm Architecture Reference Manual, `ESR_EL2`).

/// As an operand, register 31 reads as zero and ignores writes.
pub type Register = Option<u32>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trap {
    /// A load from outside its memory.
    Load(Load),
    /// A store of this many bytes outside its memory.
    Store(Register, usize),
    /// `HVC`. Only this one leaves the program counter at the next instruction.
    Call,
    /// `SMC`.
    SecureCall,
    /// It read a system register that it does not have, such as a debug lock or a performance counter.
    Absent(Register),
    /// It wrote a system register that it does not have, waited, or maintained a cache outside its memory.
    Nothing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Load {
    pub register: Register,
    pub len: usize,
    is_signed: bool,
    is_64_bits: bool,
}

impl Load {
    /// The value for the load's register, given that it read the first `len` of `bytes`.
    pub fn value(self, bytes: [u8; 8]) -> u64 {
        let spare = 64 - 8 * self.len;
        let topmost = u64::from_le_bytes(bytes) << spare;
        let value =
            if self.is_signed { (topmost.cast_signed() >> spare).cast_unsigned() } else { topmost >> spare };
        if self.is_64_bits { value } else { value & 0xffff_ffff }
    }
}

/// Returns `None` for an instruction that cannot be emulated, such as a load of two registers from a device.
pub fn decode(syndrome: u64) -> Option<Trap> {
    let field = |lowest: u32, bits: u32| (syndrome >> lowest) as u32 & ((1 << bits) - 1);
    let (flag, register) = (|bit| field(bit, 1) == 1, |lowest| Some(field(lowest, 5)).filter(|n| *n != 31));
    let (is_described, is_from_table_walk, is_for_cache, is_write) = (flag(24), flag(7), flag(8), flag(6));
    let len = 1 << field(22, 2);
    Some(match field(26, 6) {
        0x01 => Trap::Nothing,
        0x16 => Trap::Call,
        0x17 => Trap::SecureCall,
        0x18 if flag(0) => Trap::Absent(register(5)),
        0x18 => Trap::Nothing,
        0x24 if is_from_table_walk => return None,
        0x24 if is_for_cache => Trap::Nothing,
        0x24 if is_described && is_write => Trap::Store(register(16), len),
        0x24 if is_described => {
            Trap::Load(Load { register: register(16), len, is_signed: flag(21), is_64_bits: flag(15) })
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn syndromes_are_decoded() {
        for (syndrome, trap) in [
            (0x9381_0046, Some(Trap::Store(Some(1), 4))), // str w1
            (0x931f_0046, Some(Trap::Store(None, 1))),    // strb wzr
            (0x93c2_8046, Some(Trap::Store(Some(2), 8))), // str x2
            (0x9200_0046, None),                          // stp
            (0x9200_0146, Some(Trap::Nothing)),           // dc civac
            (0x9381_0086, None),                          // a page table that is in no memory
            (0x5a00_0000, Some(Trap::Call)),
            (0x5e00_0000, Some(Trap::SecureCall)),
            (0x6228_07e6, Some(Trap::Nothing)),         // msr osdlr_el1, xzr
            (0x6228_0463, Some(Trap::Absent(Some(3)))), // mrs x3, oslsr_el1
            (0x07e0_0000, Some(Trap::Nothing)),         // wfi
            (0x8200_0006, None),                        // an instruction that is in no memory
        ] {
            assert_eq!(decode(syndrome), trap, "{syndrome:#x}");
        }
    }

    #[test]
    fn a_load_is_cut_and_extended_as_its_instruction_says() {
        for (syndrome, value) in [
            (0x9305_0006, 0x81),                  // ldrb w5
            (0x9325_0006, 0xffff_ff81),           // ldrsb w5
            (0x9365_8006, 0xffff_ffff_ffff_8281), // ldrsh x5
            (0x9385_0006, 0x0483_8281),           // ldr w5
            (0x93a5_8006, 0x0483_8281),           // ldrsw x5
            (0x93c5_8006, 0x8887_8685_0483_8281), // ldr x5
        ] {
            let Some(Trap::Load(load)) = decode(syndrome) else { panic!("{syndrome:#x}") };
            let bytes = [0x81, 0x82, 0x83, 0x04, 0x85, 0x86, 0x87, 0x88];
            assert_eq!((load.register, load.value(bytes)), (Some(5), value), "{syndrome:#x}");
        }
    }
}
