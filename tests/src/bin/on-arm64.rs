//! `on-arm64 PROGRAM [ARGS]` runs a static arm64 program from Cargo's folder in a nested arm64 host, with
//! `MICROAGENT_BACKEND=kvm`. `MICROAGENT_UNDER_TEST` names a dist file for it. `make test-arm64` uses it.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use base::Silent;
use microagent_tests::EXAMPLES;
use microagent_tests::nested::NestedHost;
use microagent_tests::packages::cached;
use rootfs::{Platform, RegistryOptions, RunConfig, Store};

/// No arm64 program can run here, so the packages are only unpacked, and this does what the tests need of their
/// scripts. Python's bytecode is the same on every processor.
const UNPACK_DEBIAN: &str = r#"
. /etc/os-release
mmdebstrap --quiet --variant=extract --architectures=arm64 --format=tar \
    --include='?essential' --include='apt,mawk,python3,python3-venv,git,ca-certificates' $VERSION_CODENAME packages.tar
mkdir kept tree
tar -xf packages.tar -C tree --exclude ./dev --exclude ./usr/share/doc --exclude ./usr/share/locale
cd tree
mkdir -p etc/ssl/certs usr/local/share/ca-certificates var/lib/dpkg
touch var/lib/dpkg/status
cp usr/share/base-passwd/passwd.master etc/passwd
cp usr/share/base-passwd/group.master etc/group
cat usr/share/ca-certificates/*/*.crt > etc/ssl/certs/ca-certificates.crt
ln -s mawk usr/bin/awk
python3 -m compileall -qq --invalidation-mode unchecked-hash usr/lib/python3* || true
tar -cf ../kept/layer.tar --owner 0 --group 0 .
"#;

/// Only `local/debian`, since the dist file brings the rest.
fn make_fixtures(fixtures: &Path) -> Result<()> {
    let (registries, name) = (RegistryOptions::default(), "local/debian".parse()?);
    let store =
        Store::new(fixtures.join("images"), &registries, &Silent).for_platform(Platform::linux("arm64"));
    if !store.has(&name)? {
        let config =
            RunConfig { cmd: vec!["bash".into()], env: vec!["LANG=C.UTF-8".into()], ..RunConfig::default() };
        store.import(&cached("debian-arm64", UNPACK_DEBIAN)?.join("layer.tar"), config, &name)?;
    }
    Ok(())
}

fn main() -> Result<ExitCode> {
    let mut words = std::env::args().skip(1);
    let path = std::path::absolute(words.next().context("usage: on-arm64 PROGRAM [ARGS]")?)?;
    let dist =
        PathBuf::from(std::env::var_os("MICROAGENT_UNDER_TEST").context("MICROAGENT_UNDER_TEST is not set")?);
    let built = path.ancestors().find(|folder| folder.ends_with("release")).context("that is not Cargo's")?;
    let fixtures = built.join("fixtures");
    make_fixtures(&fixtures)?;

    let first = format!(
        "export MICROAGENT_STATE_DIR='{}'; '{}' --output text setup",
        fixtures.display(),
        dist.display()
    );
    let examples = EXAMPLES.map(|name| built.join("examples").join(name));
    let host = [fixtures, dist, path.clone()]
        .into_iter()
        .chain(examples)
        .fold(NestedHost::arm64(), NestedHost::with);
    host.show(&first, [path.display().to_string()].into_iter().chain(words))
}
