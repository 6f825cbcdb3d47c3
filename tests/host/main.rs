//! Tests whose results do not depend on the back end. They may use any program that
//! `tests/packages.txt` installs.

mod images;
mod kernel;
mod registry;
mod usage;
