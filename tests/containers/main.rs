//! Tests of Docker, Podman and other large programs in guests, and of `build`. `make test-containers` runs them.
//!
//! Those that are ignored are slow, and run in `make soak`. Those in `programs` and `compose` need the images that
//! `tests/container-fixtures` adds.

#![cfg(target_os = "linux")]

mod builds;
mod compose;
mod docker;
mod dockerfiles;
mod programs;
