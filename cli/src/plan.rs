//! `uringlog plan`: estimates capacity, and validates an estimate against benchmark results.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use uringlog_config::sanitize_text;
use uringlog_harness::BenchmarkResults;
use uringlog_harness::plan::validation::PlanValidation;
use uringlog_harness::plan::{CapacityPlan, PlanInput};

#[derive(Parser)]
#[command(name = "uringlog plan", args_override_self = true)]
pub(crate) struct PlanArguments {
    /// TOML file whose keys are the workload, target and hardware flags. Flags override it
    file: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write an HTML page with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write a suite that benchmarks the load of one node
    #[arg(long, value_name = "FILE")]
    write_suite: Option<PathBuf>,
    /// Compare the results of a suite with the model's predictions
    #[arg(long, alias = "compare", value_name = "DIR")]
    check: Option<PathBuf>,
    #[command(flatten)]
    input: PlanInput,
}

impl PlanArguments {
    fn write_output_file(&self, path: &Path, file_contents: &str) -> anyhow::Result<()> {
        let is_input_file = self
            .file
            .as_ref()
            .and_then(|file| Some(file.canonicalize().ok()? == path.canonicalize().ok()?));
        anyhow::ensure!(
            is_input_file != Some(true),
            "{} is the input file; choose another output path",
            path.display()
        );
        std::fs::write(path, file_contents)
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

pub(crate) fn run_plan(mut arguments: PlanArguments) -> anyhow::Result<ExitCode> {
    if let Some(file) = &arguments.file {
        let file_flags = PlanInput::read_flags_file(file)?.into_iter().map(Into::into);
        arguments = PlanArguments::parse_from(
            std::env::args_os().take(1).chain(file_flags).chain(std::env::args_os().skip(2)),
        );
    }
    let input = &arguments.input;
    let mut output = io::stdout();
    let model = input.load_model()?;
    let is_validation_only = arguments.check.is_some()
        && !input.has_ingress_or_nodes()
        && arguments.html.is_none()
        && arguments.write_suite.is_none();
    let plan = (!is_validation_only).then(|| CapacityPlan::new(input, &model)).transpose()?;
    let mut failure_messages = Vec::new();
    if let Some(plan) = &plan {
        arguments
            .html
            .iter()
            .try_for_each(|path| arguments.write_output_file(path, &plan.render_html()?))?;
        arguments
            .write_suite
            .iter()
            .try_for_each(|path| arguments.write_output_file(path, &plan.generate_suite()))?;
        failure_messages.clone_from(&plan.infeasibility_reasons);
    }
    match (&arguments.check, &plan) {
        (Some(path), _) => {
            let validation = PlanValidation::new(
                &model,
                &BenchmarkResults::read(path)?,
                plan.as_ref().and_then(CapacityPlan::get_single_node_target),
            )?;
            if arguments.json {
                writeln!(output, "{:#}", serde_json::json!(validation))?
            } else {
                validation.build_table().write_text(output)?
            }
            failure_messages.extend(validation.failures);
        }
        (None, Some(plan)) if arguments.json => writeln!(output, "{:#}", plan.to_json())?,
        (None, plan) => plan.iter().try_for_each(|plan| plan.write_text(&mut output))?,
    }
    failure_messages
        .iter()
        .for_each(|failure_message| eprintln!("error: {}", sanitize_text(failure_message)));
    Ok(ExitCode::from(u8::from(!failure_messages.is_empty())))
}
