//! Tests that boot real guests. `make test` runs them once on each back end.
//!
//! They may use only BusyBox and `microagent`, since the nested KVM host has nothing else.

mod commands;
mod failures;
mod images;
mod library;
mod machine;
mod ownership;
mod streams;
