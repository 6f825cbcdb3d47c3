//! Tests whose results do not depend on the back end. They may use any program that
//! `tests/packages.txt` installs.

#![cfg(target_os = "linux")]

mod contract;
mod credentials;
mod folders;
mod images;
mod kernel;
mod layers;
mod layout;
mod manual;
mod mirrors;
mod network;
mod proxies;
mod registry;
mod servers;
mod starter;
mod store;
mod usage;
mod workspaces;
