//! The examples in the manual, for tests to run as they stand.

use std::path::Path;

use crate::{Finished, Sandbox};

/// The README's tour.
pub fn tour() -> String {
    blocks(include_str!("../../README.md"), "A tour", "sh")
}

/// The blocks of `language` in the section of `page` that has this `heading`, as one text. The page's own
/// heading starts with its `#`.
#[track_caller]
pub fn blocks(page: &str, heading: &str, language: &str) -> String {
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).expect(heading);
    let fenced = section.split("```").skip(1).step_by(2);
    let text: String = fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect();
    assert!(!text.is_empty(), "{heading} has no {language}");
    text
}

impl Sandbox {
    /// Runs `script` in the folder `project`, until a line fails. `program` and the examples are on its `PATH`.
    pub fn follow(&self, program: &Path, script: &str) -> Finished {
        let inherited = std::env::var_os("PATH").unwrap();
        let ours = [program.with_file_name(""), crate::example("")];
        let path = std::env::join_paths(ours.into_iter().chain(std::env::split_paths(&inherited))).unwrap();
        let script = format!("mkdir -p project; cd project\n{script}");
        self.start(self.program("sh").args(["-ec", &script]).env("PATH", path)).finish()
    }
}
