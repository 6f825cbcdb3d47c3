//! Programs that need much of a kernel.

use microagent_tests::Sandbox;
use microagent_tests::lab::in_lab;

use crate::docker::load_busybox;

#[test]
#[ignore = "slow"]
fn a_user_runs_bubblewrap_and_mounts_with_fuse() {
    let sandbox = Sandbox::ready();
    sandbox.cli("create w --image local/programs --user nobody -w /tmp").json(0);
    sandbox.cli("start w").json(0);
    let sandboxed = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev --tmpfs /tmp sh -c 'echo $$; grep -c : /proc/net/dev'";
    assert_eq!(sandbox.ask("w", sandboxed), "2\n1");

    let fuse =
        "set -e; mkdir files fuse loop; echo packed > files/a; mksquashfs files image -quiet -no-progress
                squashfuse image fuse; cat fuse/a; fusermount3 -u fuse";
    assert_eq!(sandbox.ask("w", fuse), "packed");
    assert_eq!(sandbox.cli("exec -u 0 w -- sh -c 'mount image loop && cat loop/a'").ok(), "packed\n");
}

#[test]
#[ignore = "slow"]
fn podman_has_overlay_storage_a_bridge_and_the_workspaces_authorities() {
    in_lab(|lab| {
        let sandbox = &lab.sandbox;
        sandbox.cli("create w --image local/programs --ca-cert ca.pem --egress-deny other.example").json(0);
        sandbox.cli("start w").json(0);
        load_busybox(sandbox, "podman");
        let script = r#"podman info --format '{{.Store.GraphDriverName}} {{index .Store.GraphStatus "Backing Filesystem"}}'
            podman run --rm local/busybox sh -c 'wget -qO- http://www.example/hello; wget -qO- http://other.example/hello || echo denied
                                                 grep -c BEGIN $NODE_EXTRA_CA_CERTS'"#;
        assert_eq!(sandbox.inside(script).exited(0), "overlay extfs\nhello\ndenied\n1\n");
    });
}
