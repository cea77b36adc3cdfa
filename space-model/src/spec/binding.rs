//! Fills a sweep's values into its description, to make one job.

use super::{Bindings, Command, JobSpec, Labels};
use std::collections::BTreeMap;

impl JobSpec {
    /// The texts in which placeholders are replaced.
    #[doc(hidden)]
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let single = [
            &self.labels.name,
            &self.command.executable,
            &self.command.stdin,
            &self.command.stdout,
            &self.command.stderr,
            &self.command.cwd,
            &self.command.call,
        ];
        let inputs = self
            .files
            .inputs
            .iter()
            .flat_map(|input| [&input.name, &input.source].into_iter().chain(input.replace.values()));
        let outputs =
            self.files.outputs.iter().flat_map(|output| std::iter::once(&output.name).chain(&output.target));
        let lists = self
            .command
            .arguments
            .iter()
            .chain(&self.command.setup)
            .chain(&self.recovery.undo)
            .chain(&self.recovery.checkpoint)
            .chain(self.command.env.values())
            .chain(self.command.executables.values());
        single.into_iter().flatten().chain(lists).chain(inputs).chain(outputs).map(String::as_str)
    }

    /// Like [`Self::texts`], but mutable.
    #[doc(hidden)]
    pub fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let Self {
            labels: Labels { name, .. },
            command: Command { executable, stdin, stdout, stderr, cwd, call, .. },
            ..
        } = self;
        let inputs = self.files.inputs.iter_mut().flat_map(|input| {
            [&mut input.name, &mut input.source].into_iter().chain(input.replace.values_mut())
        });
        let outputs = self
            .files
            .outputs
            .iter_mut()
            .flat_map(|output| std::iter::once(&mut output.name).chain(&mut output.target));
        let lists = [&mut self.command.arguments, &mut self.command.setup, &mut self.recovery.checkpoint]
            .into_iter()
            .flatten();
        let maps = self.command.env.values_mut().chain(self.command.executables.values_mut());
        let single = [name, executable, stdin, stdout, stderr, cwd, call].into_iter().flatten();
        single.chain(lists).chain(&mut self.recovery.undo).chain(maps).chain(inputs).chain(outputs)
    }

    /// An upper bound on the number of placeholders, including those in the alternatives.
    #[doc(hidden)]
    pub fn max_placeholders(&self) -> usize {
        let own = self.texts().map(|text| text.matches('{').count());
        own.chain(self.alternatives().map(Self::max_placeholders)).sum()
    }

    /// The one job of the sweep that has these values.
    #[doc(hidden)]
    pub fn bind(&self, bindings: &Bindings) -> Self {
        let mut job = self.clone();
        job.sweep = Vec::new();
        if self.sweep.is_empty() {
            return job;
        }
        let mut variables = BTreeMap::new();
        let is_quoted = self.quoted_arguments();
        let (code, arguments): (Vec<_>, Vec<_>) =
            job.command.arguments.iter_mut().enumerate().partition(|(position, _)| is_quoted(*position));
        let [code, arguments] = [code, arguments].map(|part| part.into_iter().map(|(_, text)| text));
        for text in job.command.setup.iter_mut().chain(code).chain(&mut job.recovery.undo) {
            *text = bindings.fill_shell(text, &mut variables);
        }
        let single = [
            &mut job.labels.name,
            &mut job.command.executable,
            &mut job.command.stdin,
            &mut job.command.stdout,
            &mut job.command.stderr,
            &mut job.command.cwd,
            &mut job.command.call,
        ];
        let inputs = job
            .files
            .inputs
            .iter_mut()
            .flat_map(|input| std::iter::once(&mut input.name).chain(input.replace.values_mut()));
        let lists = arguments.chain(job.command.env.values_mut()).chain(job.command.executables.values_mut());
        for text in single.into_iter().flatten().chain(lists).chain(inputs) {
            *text = bindings.fill(text);
        }
        for input in &mut job.files.inputs {
            input.source = bindings.fill_uri(&input.source);
        }
        // Drop inputs with an empty source, such as those from an empty cell of a sample sheet.
        job.files.inputs.retain(|input| !input.source.is_empty());
        for output in &mut job.files.outputs {
            output.name = if output.literal {
                bindings.fill(&output.name)
            } else {
                bindings.fill_pattern(&output.name)
            };
            output.target = output.target.as_deref().map(|target| bindings.fill_uri(target));
        }
        job.recovery.checkpoint.iter_mut().for_each(|pattern| *pattern = bindings.fill_pattern(pattern));
        job.command.env.extend(variables);
        job
    }
}
