//! What the benchmark runs: two roots, a project, and a state directory that has the roots as images.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use microagent_tests::image::{Image, Layer};
use microagent_tests::packages::{cached, output_of};
use microagent_tests::{fixtures, program};
use serde_json::json;

pub const CRUN: &str = "/usr/bin/crun";
pub const STATE: &str = "state";
pub const PROJECT: &str = "project";

/// The names of the roots. Each is also `NAME.tar`, and the image `local/NAME`.
pub const BUSYBOX: &str = "bench-busybox";
pub const DEBIAN: &str = "bench-debian";

pub const PATH: &str = "PATH=/usr/bin:/bin";

const PROJECT_FILES: usize = 50;

/// Debian with Python, git and a C compiler, and an archive of 10,000 small files.
const MAKE_DEBIAN: &str = r#"
mkdir kept files
for folder in $(seq 100); do
    mkdir files/$folder
    for file in $(seq 100); do seq $file 300 > files/$folder/$file; done
done
tar --create --file files.tar files
mmdebstrap --variant=essential --include=python3,git,gcc,libc6-dev,make --skip=output/mknod \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook='upload files.tar /files.tar' --customize-hook='rm -rf "$1"/dev/* || true' \
    bookworm kept/root.tar $(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
"#;

pub fn prepare(folder: &Path, with_debian: bool) -> Result<()> {
    fs::create_dir(folder.join(STATE))?;
    output_of(Command::new("cp").arg("-a").arg(fixtures().join("kernels")).arg(folder.join(STATE)))?;
    write_project(&folder.join(PROJECT))?;

    let busybox = Layer::with_programs(&["sh", "echo"]).folder("tmp", 0);
    let busybox =
        busybox.file("etc/passwd", 0o644, "root:x:0:0::/:/bin/sh\n").file("etc/group", 0o644, "root:x:0:\n");
    add_root(folder, BUSYBOX, busybox.into_tar())?;
    if with_debian {
        add_root(folder, DEBIAN, fs::read(cached(DEBIAN, MAKE_DEBIAN)?.join("root.tar"))?)?;
    }
    Ok(())
}

fn add_root(folder: &Path, name: &str, tar: Vec<u8>) -> Result<()> {
    fs::write(folder.join(name).with_extension("tar"), &tar)?;
    let archive = tempfile::NamedTempFile::new()?;
    let image = Image::from_tars(vec![tar], json!({ "Env": [PATH] }));
    fs::write(&archive, image.docker_archive(&format!("local/{name}:latest")))?;
    let mut load = Command::new(program());
    load.env("MICROAGENT_STATE_DIR", folder.join(STATE)).args(["images", "load"]).arg(archive.path());
    output_of(&mut load).map(drop)
}

/// A C program of a few sources among other small files.
fn write_project(project: &Path) -> Result<()> {
    fs::create_dir(project)?;
    fs::write(project.join("Makefile"), "program: main.o one.o two.o\n\t$(CC) -o $@ $^\n")?;
    fs::write(project.join(".gitignore"), "*.o\nprogram\n")?;
    fs::write(
        project.join("main.c"),
        "int one(void), two(void);\nint main(void) { return one() + two(); }\n",
    )?;
    for name in ["one", "two"] {
        let source = format!("#include <stdio.h>\nint {name}(void) {{ return puts(\"{name}\"); }}\n");
        fs::write(project.join(name).with_extension("c"), source)?;
    }
    for number in 5..PROJECT_FILES {
        fs::write(project.join(format!("{number}.txt")), number.to_string().repeat(500))?;
    }
    Ok(())
}
