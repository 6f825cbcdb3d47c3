//! The names of a guest's signals.

/// Linux's signals, in order from 1.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP \
                       TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const SIGRTMIN: i32 = 34;

/// The guest's number for a signal such as `SIGQUIT`, `quit` or `3`.
pub fn signal_number(text: &str) -> Option<i32> {
    let text = text.trim().to_ascii_uppercase();
    let name = text.strip_prefix("SIG").unwrap_or(&text);
    let by_name =
        SIGNALS.split_whitespace().zip(1..).find(|(known, _)| *known == name).map(|(_, number)| number);
    let real_time = || {
        name.strip_prefix("RTMIN")
            .and_then(|rest| if rest.is_empty() { Some(0) } else { rest.parse::<u8>().ok() })
    };
    let number = by_name.or_else(|| Some(SIGRTMIN + i32::from(real_time()?))).or_else(|| name.parse().ok());
    number.filter(|number| (1..=64).contains(number))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stop_signals_are_read_as_docker_reads_them() {
        let texts = ["", "SIGQUIT", "winch", "9", "SIGRTMIN+3", "RTMIN", "SIGSYS", "0", "99", "SIGNOPE"];
        assert_eq!(
            texts.map(|text| signal_number(text).unwrap_or(-1)),
            [-1, 3, 28, 9, 37, 34, 31, -1, -1, -1]
        );
    }
}
