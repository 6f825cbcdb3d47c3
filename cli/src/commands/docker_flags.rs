//! Flags that people type from habit with Docker. Each is harmless here, or its error says what to use.

use microagent::{Error, ErrorKind, Result};

#[derive(clap::Args)]
pub struct DockerFlags {
    /// Ignored, since every guest has an init that reaps orphans and forwards signals
    #[arg(long, hide = true)]
    init: bool,

    /// Check that the guest will be of this platform, which must be the host's
    #[arg(long, value_name = "linux/ARCH")]
    platform: Option<String>,

    #[arg(long, hide = true)]
    privileged: bool,

    #[arg(long, hide = true)]
    mount: Vec<String>,

    #[arg(short = 'P', long, hide = true)]
    publish_all: bool,

    #[arg(long, hide = true)]
    gpus: Option<String>,
}

impl DockerFlags {
    pub fn check(&self) -> Result<()> {
        let refused = [
            (self.privileged, "--privileged", "Leave it out. Root in a guest already has every capability."),
            (!self.mount.is_empty(), "--mount", "Use -v SOURCE:/PATH[:ro], or --tmpfs."),
            (self.publish_all, "--publish-all", "Name each port with -p HOSTPORT:GUESTPORT."),
            (self.gpus.is_some(), "--gpus", "Leave it out. A guest has none of the host's devices."),
        ];
        if let Some((_, flag, remedy)) = refused.into_iter().find(|(is_given, ..)| *is_given) {
            return Err(Error::new(ErrorKind::Unsupported, format!("there is no {flag}"), remedy));
        }

        let own = if cfg!(target_arch = "aarch64") { ["arm64", "aarch64"] } else { ["amd64", "x86_64"] };
        let is_own = |platform: &str| {
            let platform = platform.to_ascii_lowercase();
            let architecture = platform.strip_prefix("linux/").unwrap_or(&platform).split('/').next();
            platform == "linux" || architecture.is_some_and(|name| own.contains(&name))
        };
        match self.platform.as_deref().filter(|platform| !is_own(platform)) {
            Some(other) => Err(Error::new(
                ErrorKind::Unsupported,
                format!("this host's guests are linux/{}, and cannot be {other}", own[0]),
                "Leave --platform out, or use a host of that architecture.",
            )),
            None => Ok(()),
        }
    }
}
