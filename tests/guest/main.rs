//! Tests that boot real guests. `make soak` runs them on each back end, and `make test` all on one and some on KVM.
//!
//! They may use only BusyBox, git, OpenSSH, rsync and `microagent`, since the nested KVM host has nothing else. A Mac runs
//! those that need no namespaces and no `/proc` on the host.

// On a Mac, the helpers of the tests that are left out are unused.
#![cfg_attr(target_os = "macos", allow(unused))]

mod commands;
#[cfg(target_os = "linux")]
mod confinement;
#[cfg(target_os = "linux")]
mod crashes;
mod debug_log;
mod defaults;
mod devices;
mod docker_habits;
#[cfg(target_os = "linux")]
mod egress;
mod exec;
#[cfg(target_os = "linux")]
mod exports;
#[cfg(target_os = "linux")]
mod failed_steps;
mod failures;
mod files;
mod folders;
mod forks;
mod formats;
mod hostile_folders;
#[cfg(target_os = "linux")]
mod hosts;
mod images;
mod jobs;
mod kernel;
mod last_release;
mod library;
mod lifecycle;
#[cfg(target_os = "linux")]
mod limits;
mod machine;
mod manual;
#[cfg(target_os = "linux")]
mod mediation;
mod memory;
#[cfg(target_os = "linux")]
mod network;
mod ownership;
mod pause;
mod ports;
#[cfg(target_os = "linux")]
mod real_clients;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod registers;
mod repositories;
#[cfg(target_os = "linux")]
mod secrets;
mod security;
mod snapshots;
mod ssh;
mod streams;
mod supervision;
#[cfg(target_os = "linux")]
mod suspension;
mod two_way;
mod unsynced;
mod verification;
mod volumes;
mod warm;
