//! `uringlog users`: lists, adds and deletes SCRAM credentials.
//!
//! A password is read from the terminal or standard input. Only its salted hash is sent or stored.

use std::io::{self, BufRead, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow, ensure};
use uringlog_broker::users_file;
use uringlog_client::{ClusterClient, check_error_code};
use uringlog_config::decode_stream;
use uringlog_wire::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use uringlog_wire::messages::{
    AlterUserScramCredentialsRequest, DescribeUserScramCredentialsRequest,
};
use uringlog_wire::security::{Credential, ITERATION_RANGE, SaslMechanism, ScramHash};
use uringlog_wire::to_str_bytes;

use super::connection::ConnectionArguments;
use super::flags::{reject_inapplicable_flags, require_flags};
use super::output::{OutputFormat, row};

const PASSWORD_BYTES_MAX: usize = 1024;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum UserAction {
    List,
    /// Add a user, or change its password
    Add,
    Delete,
}

#[derive(clap::Args)]
pub(crate) struct UsersArguments {
    action: UserAction,
    /// User name
    name: Option<String>,
    /// Operate on this sasl.users.file instead of a running cluster
    #[arg(long, value_name = "FILE", conflicts_with_all = ["bootstrap_server", "command_config"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    output: OutputFormat,
    #[command(flatten)]
    connection: ConnectionArguments,
}

/// The user name, hash function and iteration count of each credential.
type CredentialList = Vec<(String, ScramHash, u32)>;

fn read_password() -> anyhow::Result<String> {
    let password = if io::stdin().is_terminal() {
        let password = rpassword::prompt_password("Password: ")?;
        ensure!(
            password == rpassword::prompt_password("Confirm password: ")?,
            "the passwords do not match; nothing was changed"
        );
        password
    } else {
        let input = decode_stream(io::stdin());
        let first_line =
            io::BufReader::new(input.take(2 * PASSWORD_BYTES_MAX as u64)).lines().next();
        first_line.transpose().context("the password must be UTF-8 text")?.unwrap_or_default()
    };
    ensure!(
        (1..=PASSWORD_BYTES_MAX).contains(&password.len()) && !password.contains('\0'),
        "expected a password of 1 to {PASSWORD_BYTES_MAX} bytes, without NUL, on the first line of standard input"
    );
    Ok(password)
}

fn list_file_credentials(path: &Path) -> anyhow::Result<CredentialList> {
    let users = users_file::read_credentials(path).map_err(|message| anyhow!(message))?;
    Ok(users
        .into_iter()
        .map(|((name, hash), credential)| (name, hash, credential.iterations))
        .collect())
}

fn list_cluster_credentials(cluster: &mut ClusterClient) -> anyhow::Result<CredentialList> {
    let response =
        cluster.send_request(&DescribeUserScramCredentialsRequest::default().with_users(None))?;
    check_error_code(
        "DescribeUserScramCredentials",
        response.error_code,
        response.error_message.as_deref(),
    )?;
    let credentials = response
        .results
        .iter()
        .flat_map(|user| user.credential_infos.iter().map(move |credential| (user, credential)));
    Ok(Iterator::collect(credentials.filter_map(|(user, credential)| {
        Some((
            user.user.to_string(),
            ScramHash::from_mechanism_id(credential.mechanism)?,
            credential.iterations as u32,
        ))
    })))
}

/// Sets the SCRAM credential of user `name` for `hash`, or deletes the credential if `password` is
/// `None`.
///
/// Kafka accepts only one change per user in a request.
fn alter_credential(
    cluster: &mut ClusterClient,
    name: &str,
    hash: ScramHash,
    password: Option<&str>,
) -> anyhow::Result<()> {
    let request = AlterUserScramCredentialsRequest::default();
    let mechanism = hash as i8;
    let salt = uuid::Uuid::new_v4().into_bytes().to_vec();
    let iteration_count = *ITERATION_RANGE.start();
    let request = match password {
        Some(password) => request.with_upsertions(vec![
            ScramCredentialUpsertion::default()
                .with_name(to_str_bytes(name))
                .with_mechanism(mechanism)
                .with_iterations(iteration_count as i32)
                .with_salted_password(
                    hash.derive_salted_password(password.as_bytes(), &salt, iteration_count).into(),
                )
                .with_salt(salt.into()),
        ]),
        None => request.with_deletions(vec![
            ScramCredentialDeletion::default()
                .with_name(to_str_bytes(name))
                .with_mechanism(mechanism),
        ]),
    };
    for result in cluster.send_request(&request)?.results {
        check_error_code(
            format_args!("user {name}"),
            result.error_code,
            result.error_message.as_deref(),
        )?;
    }
    Ok(())
}

pub(crate) fn run_users(
    UsersArguments { action, name, file, output, connection }: &UsersArguments,
) -> anyhow::Result<ExitCode> {
    reject_inapplicable_flags(
        *action,
        &[("a user name", name.is_some(), &[UserAction::Add, UserAction::Delete])],
    )?;
    require_flags(*action == UserAction::List || name.is_some(), "a user name")?;
    let name = name.as_deref().unwrap_or_default();
    let mut cluster = file.is_none().then(|| connection.connect()).transpose()?;
    let (password, existing_credentials) = match (action, &mut cluster, file) {
        (UserAction::Add, ..) => (Some(read_password()?), Vec::new()),
        (_, Some(cluster), _) => (None, list_cluster_credentials(cluster)?),
        (.., path) => (
            None,
            list_file_credentials(path.as_ref().expect("--file is set if there is no cluster"))?,
        ),
    };
    if *action == UserAction::List {
        let rows = existing_credentials.iter().map(|(name, hash, iteration_count)| {
            row![name, SaslMechanism::Scram(*hash).name(), iteration_count]
        });
        output.print_table(&["user", "mechanism", "iterations"], rows.collect())?;
        return Ok(ExitCode::SUCCESS);
    }
    let scram_hashes = Vec::from_iter(ScramHash::ALL.into_iter().filter(|hash| {
        password.is_some()
            || existing_credentials
                .iter()
                .any(|(user, user_hash, _)| user == name && user_hash == hash)
    }));
    ensure!(
        !scram_hashes.is_empty(),
        "there is no user {}; if it is defined in a broker's sasl.users.file, pass --file",
        name.escape_debug()
    );
    if let Some(path) = file {
        let credentials = scram_hashes
            .into_iter()
            .filter_map(|hash| Some(Credential::new(hash, password.as_ref()?.as_bytes())));
        users_file::replace_credentials(path, name, &Vec::from_iter(credentials))
            .map_err(|message| anyhow!(message))?;
    } else if let Some(cluster) = &mut cluster {
        scram_hashes
            .into_iter()
            .try_for_each(|hash| alter_credential(cluster, name, hash, password.as_deref()))?;
    }
    output.print_confirmation(
        if *action == UserAction::Add { "Added" } else { "Deleted" },
        "user",
        name,
    )?;
    Ok(ExitCode::SUCCESS)
}
