//! `-c` and `-f`: the settings, in a form that serves as a `ucx.conf`.

use serde_json::json;
use ucs::{Settings, settings::Source};

use super::{Args, Page};

/// With `bare`, a line ends with its value, as the scripts that read `ucx_info` expect.
pub fn describe(page: &mut Page, settings: &Settings, args: &Args, bare: bool) {
    let filter = args.filter.as_deref().unwrap_or_default().to_uppercase();
    let mut members = Vec::new();
    for setting in Settings::TABLE {
        let (name, source) = (format!("UCX_{}", setting.name), setting.source(settings));
        if !name.contains(&filter) {
            continue;
        }
        let value = setting.value(settings);
        let quote = if value.contains(['#', ';']) { "\"" } else { "" };
        let mark = if args.comment_defaults && *source == Source::Default { "# " } else { "" };
        let line = format!("{mark}{name}={quote}{value}{quote}");
        if args.full {
            page.line(format_args!("#\n# {}\n#\n# syntax:    {}", setting.help, setting.syntax()));
            page.line(format_args!("# source:    {source}\n#\n{line}\n"));
        } else if bare {
            page.line(line);
        } else {
            page.line(format_args!("{line:<39} # {source}"));
        }
        members.push(json!({
            "name": name,
            "value": value,
            "source": source.to_string(),
            "default": setting.default,
            "syntax": setting.syntax(),
            "help": setting.help,
        }));
    }
    for (name, value, source) in settings.per_transport().filter(|it| it.0.contains(&filter)) {
        let line = format!("{name}={value}");
        page.line(if bare { line } else { format!("{line:<39} # {source}") });
        members.push(json!({ "name": name, "value": value, "source": source.to_string() }));
    }
    for name in settings.ignored().iter().filter(|name| !bare && name.contains(&filter)) {
        page.line(format_args!("# {name} has no effect in rucx"));
    }
    page.member("settings", members);
    page.member("ignored", settings.ignored());
}
