//! The `microagent` program.

fn main() -> std::process::ExitCode {
    microagent_cli::main()
}
