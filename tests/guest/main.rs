//! Tests that boot real guests. `make test` runs them once on each back end.
//!
//! They may use only BusyBox, git and `microagent`, since the nested KVM host has nothing else.

mod commands;
mod confinement;
mod crashes;
mod egress;
mod exec;
mod failures;
mod files;
mod folders;
mod forks;
mod formats;
mod hostile_folders;
mod images;
mod library;
mod lifecycle;
mod limits;
mod machine;
mod mediation;
mod network;
mod ownership;
mod pause;
mod real_clients;
mod secrets;
mod security;
mod snapshots;
mod streams;
mod supervision;
mod verification;
mod volumes;
mod warm;
