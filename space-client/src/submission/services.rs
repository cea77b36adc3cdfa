//! Makes the draft of a service's calls: finds the service, gives its arguments the sweep's values, and stages their files.

use super::braces::resembles;
use super::context::Context;
use super::draft::{Draft, LaterValues};
use super::input_source::source;
use super::inputs::add_unresolved;
use super::options::JobOptions;
use super::uploads::Uploads;
use crate::error::{ErrorContext, Result};
use crate::{Axis, JobSpec, Service, Values};
use space_model::invalid;
use space_model::service::{Arguments, Field, FileArgument, Type, split_argument};
use space_model::spec::{Bindings, braced, mentions};

fn placeholder(name: &str) -> String {
    format!("{name}={{{name}}}")
}

pub fn draft(options: &JobOptions, title: &str) -> Result<Draft> {
    if options.shell || options.app.is_some() || options.commands.is_some() || !options.files.is_empty() {
        invalid!(
            "a service takes only arguments, as NAME=VALUE; leave out --shell, --app, --commands and files"
        );
    }
    let mut spec = JobSpec::application(title).args(&options.command);
    spec.command.service = Some(String::new());
    Ok(Draft { spec, origin: format!("the service {title}"), ..Draft::default() })
}

/// Looks the service up. Each argument that is not given gets the placeholder of its own name, so that a table's column can fill it.
pub async fn look_up(draft: &mut Draft, uploads: &mut Uploads) -> Result<()> {
    let command = &draft.spec.command;
    let Some(name) = command.application.as_ref().filter(|_| command.service.is_some()) else {
        return Ok(());
    };
    let title =
        command.application_version.as_ref().map_or(name.clone(), |version| format!("{name}@{version}"));
    let Some(list) = uploads.services(&title, &draft.spec.requires.sites).await? else { return Ok(()) };
    let service = list.find(&title, &draft.spec.requires.sites)?;
    service.assign(&mut draft.spec);
    let given = draft.spec.command.arguments.iter().map(|word| service.input(split_argument(word)?.0));
    let given = given.collect::<Result<Vec<_>, _>>()?;
    let open: Vec<_> = service
        .inputs
        .iter()
        .filter(|field| !given.contains(field))
        .map(|field| field.name.clone())
        .collect();
    draft.spec.command.arguments.extend(open.iter().map(|name| placeholder(name)));
    draft.service = Some((service.into(), open));
    Ok(())
}

/// The name in the job's folder for one file of an argument. The file is added as an input, unless the job gets it already.
fn stage(draft: &mut Draft, field: &Field, (position, text): (usize, &str)) -> String {
    let names = draft.spec.sweep.iter().flat_map(|axis| &axis.names);
    let values = Bindings::new(0, names.map(|name| (name.clone(), name.clone())).collect());
    let whole = text.strip_prefix('{').and_then(|text| text.strip_suffix('}'));
    let column = whole.and_then(|name| values.get(name));
    let is_swept_file = column.is_some_and(|name| values.get(&format!("#file{name}")).is_some());
    let is_from_step = draft.later_values == LaterValues::Certain && mentions(text, "")
        || draft.step_inputs.iter().any(|name| name == text);
    let is_input = draft.spec.files.inputs.iter().any(|input| input.name == text)
        || draft.unresolved.iter().any(|(number, wanted)| {
            wanted.text == text
                && draft.spec.files.inputs[*number].name.is_empty()
                && (column.is_some() || !text.starts_with(['/', '.']) && !text.contains(':'))
        });
    if is_swept_file || is_from_step || is_input {
        return text.into();
    } else if column.is_some() {
        // The value then becomes the staged file's name.
        add_unresolved(draft, String::new(), text.into(), None);
        return text.into();
    }
    // A slash inside a placeholder, as in `{/.}`, separates no folder.
    let start = braced(text).next().map_or(text.len(), |(at, _)| at);
    let name =
        FileArgument::of(&text[..start].into()).map(|file| file.name).ok().filter(|name| !name.is_empty());
    let name = match &text[start..] {
        "" => field.place(position, name.as_deref().unwrap_or(text)),
        rest => {
            let (folder, before) =
                (field.place(position, "x"), text[..start].rsplit(['/', ':']).next().unwrap_or_default());
            format!("{}{before}{rest}", folder.trim_end_matches('x'))
        }
    };
    add_unresolved(draft, name.clone(), text.into(), None);
    name
}

/// Completes the arguments once the sweep is known.
pub fn bind(draft: &mut Draft, context: &Context) -> Result<()> {
    let Some((service, open)) = draft.service.clone() else { return Ok(()) };
    let names: Vec<String> = draft.spec.sweep.iter().flat_map(|axis| axis.names.clone()).collect();
    let unfilled: Vec<_> =
        open.iter().filter(|field| !names.iter().any(|name| name.eq_ignore_ascii_case(field))).collect();
    draft.spec.command.arguments.retain(|word| unfilled.iter().all(|name| *word != placeholder(name)));
    let is_used = |name: &str| draft.texts().any(|text| mentions(text, name));
    for name in names.iter().filter(|name| name.starts_with(char::is_alphabetic) && !is_used(name)) {
        if let Some(field) = unfilled.iter().find(|field| resembles(name, field)) {
            invalid!("the sweep's {name} is no argument of the service; did you mean {field}?");
        } else if service.inputs.iter().any(|field| field.name.eq_ignore_ascii_case(name)) {
            invalid!("the argument {name} has both a value and a sweep; leave one out");
        } else if !(unfilled.is_empty() || names.len() == 1 && is_used("")) {
            let defaults: Vec<_> = unfilled.iter().map(|name| name.as_str()).collect();
            context.warn(format_args!(
                "{name} is no argument of the service, and no call is given {}",
                defaults.join(", ")
            ));
        }
    }
    if let Some(piece) = draft.spec.command.stdin.as_ref().filter(|name| braced(name).next().is_some()) {
        invalid!("no argument gets the pieces; write NAME={piece} for one of the type file");
    }
    let is_unused_range =
        |axis: &Axis| matches!(axis.values, Values::Range(_)) && !axis.names.iter().any(|name| is_used(name));
    if draft.spec.sweep.iter().any(is_unused_range) {
        context.warn("no argument has the values of --range, so the calls are repeated; write NAME={} where they belong");
    }
    for position in 0..draft.spec.command.arguments.len() {
        let word = draft.spec.command.arguments[position].clone();
        let (name, text) = split_argument(&word)?;
        let field = service.input(name)?;
        if field.kind != Type::File || text.is_empty() {
            continue;
        }
        let mut value = field.read(text).within(format_args!("the argument {name}"))?;
        for (file, number) in field.files(&mut value).zip(1..) {
            *file = stage(draft, field, (number, &Field::text_of(file))).into();
        }
        draft.spec.command.arguments[position] = format!("{name}={}", Field::text_of(&value));
    }
    Ok(())
}

/// Checks each call of a finished draft against the signature.
pub fn check(draft: &Draft) -> Result<()> {
    let Some((service, _)) = &draft.service else { return Ok(()) };
    Ok(service.check_calls(&draft.spec, draft.later_values != LaterValues::None)?)
}

/// Replaces the paths and references among one call's arguments by their sources.
pub async fn resolve_files(
    service: &Service,
    arguments: &mut Arguments,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<()> {
    for (argument, value) in service.files(arguments) {
        let Some(text) = value.as_str() else { continue };
        let (source, name) = source(text, None, false, context, uploads)
            .await
            .within(format_args!("the argument {argument}"))?;
        *value = FileArgument { name: name.unwrap_or_default(), source }.into();
    }
    Ok(())
}
