//! The top page of `--help`, which lists the verbs by task.

use std::fmt::Write;

use clap::{Command, CommandFactory};

use crate::args::Cli;
use crate::verbs::GROUPS;

/// The whole command line parser, with the verbs grouped by task in `--help`.
pub fn grouped_command() -> Command {
    let command = Cli::command();
    let heading = *command.get_styles().get_header();
    let literal = *command.get_styles().get_literal();

    let mut verbs = String::new();
    for (title, names) in GROUPS {
        let _ = writeln!(verbs, "{heading}{title}:{heading:#}");
        for verb in names.iter().filter_map(|name| command.find_subcommand(name)) {
            let about = verb.get_about().map(ToString::to_string).unwrap_or_default();
            let aliases: String =
                verb.get_visible_aliases().map(|alias| format!(" [alias: {alias}]")).collect();
            let _ = writeln!(verbs, "  {literal}{:12}{literal:#} {about}{aliases}", verb.get_name());
        }
        verbs.push('\n');
    }
    command.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{verbs}{heading}Options:{heading:#}\n{{options}}\n\n\
         `microagent COMMAND --help` describes each command."
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_verb_is_listed_once() {
        let mut command = grouped_command();
        let page = command.render_help().to_string();
        for verb in command.get_subcommands().filter(|verb| !verb.is_hide_set() && verb.get_name() != "help")
        {
            let about = verb.get_about().unwrap();
            let line = format!("\n  {:12} {about}", verb.get_name());
            assert_eq!(
                page.matches(&line).count(),
                1,
                "{} needs one place in GROUPS:\n{page}",
                verb.get_name()
            );
        }
        assert!(page.contains("--state-dir"), "{page}");
    }
}
