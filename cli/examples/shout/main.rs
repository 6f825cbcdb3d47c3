//! The `microagent` command with one more device model, that of `docs/tutorial.md`.

mod shout;

fn main() -> std::process::ExitCode {
    microagent::register_device("shout", |options: shout::Options| Ok(shout::Shout::new(options)));
    microagent_cli::main()
}
