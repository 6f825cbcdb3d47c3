//! What ordinary programs and container engines need from the guest's kernel and its init.

use std::fs;

use microagent_tests::Sandbox;
use serde_json::{Value, json};

/// The options that moby's `check-config.sh` lists as generally necessary.
const NECESSARY_FOR_DOCKER: &str = "NAMESPACES NET_NS PID_NS IPC_NS UTS_NS CGROUPS CGROUP_CPUACCT CGROUP_DEVICE \
    CGROUP_FREEZER CGROUP_SCHED CPUSETS MEMCG KEYS VETH BRIDGE BRIDGE_NETFILTER IP_NF_FILTER IP_NF_MANGLE \
    IP_NF_TARGET_MASQUERADE IP6_NF_FILTER IP6_NF_MANGLE IP6_NF_TARGET_MASQUERADE NETFILTER_XT_MATCH_ADDRTYPE \
    NETFILTER_XT_MATCH_CONNTRACK NETFILTER_XT_MATCH_IPVS NETFILTER_XT_MARK IP_NF_RAW IP_NF_NAT NF_NAT IP6_NF_RAW \
    IP6_NF_NAT POSIX_MQUEUE CGROUP_BPF";

const WANTED_BY_PROGRAMS: &str =
    "NF_TABLES NFT_COMPAT USER_NS TIME_NS FUSE_FS BLK_DEV_LOOP SQUASHFS TUN USERFAULTFD PSI OVERLAY_FS";

#[test]
fn every_option_that_docker_needs_is_on() {
    let sandbox = Sandbox::with_workspace("");
    let config = sandbox.ask("w", "zcat /proc/config.gz");
    let wanted = NECESSARY_FOR_DOCKER.split(' ').chain(WANTED_BY_PROGRAMS.split(' '));
    let off: Vec<_> = wanted.filter(|name| !config.contains(&format!("\nCONFIG_{name}=y\n"))).collect();
    assert_eq!(off, [""; 0]);

    let script = "set -e; grep -c some /proc/pressure/memory; ping6 -c 1 ::1 | grep -c 'from ::1'
        ip link add one type bridge; ip link add type veth; ip link set veth0 master one
        mkdir -p /new/old; cp /bin/busybox /new
        unshare -m sh -c 'mount --bind /new /new && cd /new && pivot_root . old && /busybox ls /'";
    assert_eq!(sandbox.ask("w", script), "1\n1\nbusybox\nold");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_32_bit_program_runs() {
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let identity = b"\x7fELF\x01\x01\x01\0\0\0\0\0\0\0\0\0";
    // An executable for the 386 with one segment, which is the whole file.
    let header = words(&[0x0003_0002, 1, 0x0804_8054, 52, 0, 0, 0x0020_0034, 1, 0]);
    let segment = words(&[1, 0, 0x0804_8000, 0x0804_8000, 96, 96, 5, 0x1000]);
    // mov eax, 1; mov ebx, 32; int 0x80
    let exit_32 = b"\xb8\x01\0\0\0\xbb\x20\0\0\0\xcd\x80";

    let sandbox = Sandbox::ready();
    sandbox.write("program", [&identity[..], &header, &segment, exit_32].concat());
    sandbox.sh(&["--copy", "{src: program, dst: /program, mode: '755'}"], "/program").exited(32);
}

#[test]
fn a_process_in_a_cgroup_of_its_own_is_still_killed_at_the_timeout() {
    let sandbox = Sandbox::with_workspace("");
    let leave = |name| {
        format!("mkdir /sys/fs/cgroup/{name}; setsid sh -c 'echo $$ > /sys/fs/cgroup/{name}/cgroup.procs; exec sleep 1000' &
                 until grep -q 'populated 1' /sys/fs/cgroup/{name}/cgroup.events; do sleep 0.1; done")
    };
    sandbox.inside(&leave("earlier")).ok();
    let script = leave("late") + "; echo moved; sleep 1000";
    assert_eq!(
        sandbox.microagent(&["exec", "--timeout", "10", "w", "--", "sh", "-c", &script]).exited(124),
        "moved\n"
    );

    let populated = |name| sandbox.ask("w", &format!("head -n 1 /sys/fs/cgroup/{name}/cgroup.events"));
    microagent_tests::eventually("the descendant has been killed", || populated("late") == "populated 0");
    assert_eq!(populated("earlier"), "populated 1");
}

#[test]
fn an_engine_gets_ext4_for_its_storage_and_no_files_from_the_last_boot() {
    let sandbox = Sandbox::ready();
    sandbox.write("folder/mine", "");
    sandbox.create("w", "-v folder:/run/docker");
    sandbox.cli("start w").json(0);
    let kind = "awk '$2 == \"/var/lib/docker\" { print $3 }' /proc/mounts";
    assert_eq!(sandbox.ask("w", kind), "");
    let install = format!(
        "mkdir -p /usr/sbin /run; touch /usr/sbin/dockerd; until [ -n \"$({kind})\" ]; do sleep 0.1; done"
    );
    sandbox.ask("w", &format!("{install}; echo layer > /var/lib/docker/kept; echo 7 > /run/docker.pid"));

    sandbox.cli("restart w").json(0);
    assert_eq!(
        sandbox.ask("w", &format!("{kind}; cat /var/lib/docker/kept; ls /run/*")),
        "ext4\nlayer\nmine"
    );
}

#[test]
fn docker_is_refused_where_it_cannot_run() {
    let sandbox = Sandbox::ready();
    sandbox.sh(&["--docker"], "true").failed(125, &["dockerd", "local/docker", "setup --image docker"]);
    sandbox.sh(&["--docker", "--security", "moderate"], "true").failed(125, &["every capability"]);

    sandbox.write("dockerd", "#!/bin/sh\necho no room >&2\n");
    sandbox.create("w", "--copy '{src: dockerd, dst: /bin/dockerd, mode: \"755\"}'");
    sandbox.cli("commit w local/broken").json(0);
    sandbox.cli("run --docker local/broken true").failed(125, &["dockerd did not start", "no room"]);
}

#[test]
fn the_kernel_of_an_earlier_release_is_replaced_and_a_users_own_is_not() {
    let sandbox = Sandbox::ready();
    let (record, current) = (sandbox.state().join("kernels/default.json"), Sandbox::fixture_kernel());
    let default = || serde_json::from_slice::<Value>(&fs::read(&record).unwrap()).unwrap();
    let ours = default();
    // Installing must not write through the links to the fixtures.
    fs::remove_dir_all(sandbox.state().join("kernels")).unwrap();
    sandbox.write("old", [fs::read(current).unwrap(), vec![0]].concat());
    sandbox.cli("kernel install --from old").json(0);
    sandbox.create("w", "");
    let mut old = default();
    assert_ne!(old["sha256"], ours["sha256"]);

    old["configuration"] = json!(base::Digest::of("an earlier configuration"));
    fs::write(&record, old.to_string()).unwrap();
    if std::env::var_os("MICROAGENT_UNDER_TEST").is_none() {
        assert!(sandbox.cli("doctor").exited(0).contains("earlier release"));
        assert_eq!(default(), old, "doctor builds nothing");
    }
    sandbox.cli("start w").json(0);
    // A nested host has nothing to build a kernel with, and then the old one must still boot.
    let can_provide = which::which("apt-get").is_ok() || std::env::var_os("MICROAGENT_UNDER_TEST").is_some();
    assert_eq!(default()["configuration"], if can_provide { &ours } else { &old }["configuration"]);
}
