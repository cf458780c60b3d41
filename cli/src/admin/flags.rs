//! Validation of an admin command's action, such as `list`, and of the flags that the action
//! accepts.

use clap::ValueEnum;

use crate::usage_error::UsageError;

/// Returns the single action selected by `positional_action` or by a flag such as `--list`.
///
/// `flag_values` has one entry per variant of `A`, in declaration order.
pub(super) fn select_action<A: ValueEnum>(
    positional_action: Option<A>,
    flag_values: &[bool],
) -> anyhow::Result<A> {
    let flag_actions = A::value_variants()
        .iter()
        .zip(flag_values)
        .filter(|(_, is_set)| **is_set)
        .map(|(action, _)| action.clone());
    let format_action_names = || {
        A::value_variants()
            .iter()
            .filter_map(|action| Some(action.to_possible_value()?.get_name().to_string()))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let mut selected_actions = positional_action.into_iter().chain(flag_actions);
    match (selected_actions.next(), selected_actions.next()) {
        (Some(action), None) => Ok(action),
        _ => {
            Err(UsageError(format!("specify exactly one action: {}", format_action_names())).into())
        }
    }
}

pub(super) fn require_flags(is_set: bool, flag_names: &str) -> Result<(), UsageError> {
    is_set.then_some(()).ok_or_else(|| UsageError(format!("this action requires {flag_names}")))
}

/// Rejects flags that `action` would ignore, since such flags indicate that another action was
/// intended.
///
/// Each entry of `flags` holds the flag names, whether any of the flags is set, and the actions
/// that accept the flags.
pub(super) fn reject_inapplicable_flags<A: ValueEnum + PartialEq>(
    action: A,
    flags: &[(&str, bool, &[A])],
) -> Result<(), UsageError> {
    let inapplicable_flag = flags
        .iter()
        .find(|(_, is_set, applicable_actions)| *is_set && !applicable_actions.contains(&action));
    let action_value = action.to_possible_value().unwrap_or_default();
    inapplicable_flag.map_or(Ok(()), |(flag, ..)| {
        Err(UsageError(format!(
            "{} does not accept {flag}; nothing was changed",
            action_value.get_name()
        )))
    })
}
