//! The programs that agents use, unchanged and with no set-up.

use std::process::Command;

use microagent_tests::lab::{Lab, PROXY, TOKEN, in_lab};
use microagent_tests::packages::{GIT, output_of};

const MAKE_WHEEL: &str = r#"
    import zipfile
    with zipfile.ZipFile("/greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "print('installed')")
        wheel.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.0.dist-info/RECORD", "")
"#;

fn stock(lab: &Lab) {
    let wheel = "greeting-1.0-py3-none-any.whl";
    lab.sandbox.write("www/simple/greeting/index.html", format!("<a href=\"/{wheel}\">{wheel}</a>"));
    lab.python(MAKE_WHEEL).ok();
    lab.sandbox.cli(&format!("cp w:/{wheel} www")).exited(0);
    let package = "Package: lab-tool\nVersion: 4.2\nArchitecture: all\nFilename: ./lab-tool.deb\nSize: 1\nDescription: x\n";
    lab.sandbox.write("www/apt/Packages", package);
    lab.sandbox.write("www/repo/file", "cloned\n");
    for line in ["init -q", "add file", "-c user.name=lab -c user.email=lab@example commit -qm one"] {
        output_of(Command::new(GIT).args(line.split(' ')).current_dir(lab.www("repo"))).unwrap();
    }
}

/// Every name is under `domain`. Only `git` is intercepted, so pip and apt see the lab's own certificate.
fn pip_git_and_apt(lab: &Lab, domain: &str, variables: &[(&str, &str)]) -> Vec<String> {
    lab.sandbox.write("token", TOKEN);
    lab.create(&format!("--memory 512 --ca-cert ca.pem --secret KEY=file:token --secret-host KEY=git.{domain} --egress-only .{domain}"));
    lab.start(variables);
    stock(lab);
    let script = format!(
        "set -e
         git clone -q https://x-access-token:$KEY@git.{domain}/repo /repo; cat /repo/file
         python3 $(echo /usr/share/python-wheels/pip-*.whl)/pip install -q --root-user-action ignore --disable-pip-version-check \
             --no-compile --target /lib/greeting --index-url https://packages.{domain}/simple greeting
         python3 /lib/greeting/greeting.py
         rm -f /etc/apt/sources.list.d/*
         printf 'deb [trusted=yes] %s://packages.{domain}/apt ./\\n' http > /etc/apt/sources.list
         printf 'deb [trusted=yes] %s://www.{domain}/apt ./\\n' https >> /etc/apt/sources.list
         apt-get update -qq --error-on=any
         cat /var/lib/apt/lists/*Packages | grep -c 'Version: 4.2'"
    );
    assert_eq!(lab.sandbox.inside(&script).exited(0), "cloned\ninstalled\n2\n");
    lab.seen()
}

#[test]
fn pip_git_and_apt_work() {
    in_lab(|lab| {
        let seen = pip_git_and_apt(lab, "example", &[]);
        assert!(
            seen.contains(&format!("POST git.example/repo/git-upload-pack x-access-token:{TOKEN}")),
            "{seen:#?}"
        );
    });
}

#[test]
fn pip_git_and_apt_work_where_only_a_proxy_resolves_names() {
    in_lab(|lab| {
        let proxy = format!("http://me:pass@{PROXY}:3128");
        let seen = pip_git_and_apt(lab, "hidden.example", &[("http_proxy", &proxy), ("https_proxy", &proxy)]);
        for asked in [
            "CONNECT git.hidden.example:443",
            "CONNECT packages.hidden.example:443",
            "GET http://packages.hidden.example/apt/./Packages",
        ] {
            assert!(seen.contains(&format!("proxy {asked}")), "{asked}: {seen:#?}");
        }
    });
}
