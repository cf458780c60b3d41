//! Sets `URINGLOG_COMMIT` to the current git commit, which benchmark results record.

use std::process::Command;

fn run_git(arguments: &[&str]) -> Option<String> {
    let command_output = Command::new("git")
        .args(arguments)
        .output()
        .ok()
        .filter(|command_output| command_output.status.success())?;
    Some(String::from_utf8_lossy(&command_output.stdout).trim().into())
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Check that git tracks build.rs, because a packaged crate may be unpacked inside an unrelated
    // repository.
    if run_git(&["ls-files", "--error-unmatch", "build.rs"]).is_some()
        && let Some(commit) = run_git(&["rev-parse", "--short=12", "HEAD"])
        && let Some(reflog_path) = run_git(&["rev-parse", "--git-path", "logs/HEAD"])
    {
        println!("cargo::rustc-env=URINGLOG_COMMIT={commit}");
        println!("cargo::rerun-if-changed={reflog_path}");
    }
}
