//! One module for each family of verbs. Each returns the exit status.

mod host;
pub mod images;
pub mod kernel;
pub mod perf;
pub mod run;

use microagent::Result;

use crate::args::{Globals, Verb};
use crate::render::Format;

pub fn dispatch(verb: Verb, globals: &Globals, format: Format) -> Result<u8> {
    match verb {
        Verb::Setup(setup) => host::setup(&globals.host()?, &setup, format),
        Verb::Doctor => host::doctor(&globals.host()?, format),
        Verb::Run(args) => run::run(&globals.host()?, *args, format),
        Verb::Images(verb) => images::run(&globals.host()?, verb, format),
        Verb::Rootfs(verb) => images::rootfs(&globals.host()?, verb, format),
        Verb::Gc => images::report(&globals.host()?.collect_garbage()?, format),
        Verb::Kernel(verb) => kernel::run(&globals.host()?, verb, format),
        Verb::Perf(verb) => perf::run(&globals.host()?, verb, format),
        Verb::Profiles => host::profiles(format),
        Verb::Version => host::version(format),
    }
}
