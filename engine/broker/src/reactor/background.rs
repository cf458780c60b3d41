//! Defers the I/O completions of seek, scrub and compaction jobs while requests are in progress.
//!
//! Resuming such a job takes hundreds of microseconds, and a request needs several event loop
//! iterations. Without the deferral, a request would wait for one job step in each of them.

use std::time::Duration;

use uringlog_io::Completion;

/// The time after which deferred completions are dispatched regardless of other completions.
const DEFERRAL_TIMEOUT: Duration = Duration::from_micros(250);

#[derive(Default)]
pub(super) struct BackgroundCompletions {
    deferred_completions: Vec<Completion>,
    /// The end of `DEFERRAL_TIMEOUT` for the oldest deferred completion.
    deadline: Option<Duration>,
}

impl BackgroundCompletions {
    pub(super) fn is_empty(&self) -> bool {
        self.deferred_completions.is_empty()
    }

    /// Moves the background entries of `completions` to `deferred_completions`. Moves all of those
    /// back if `completions` is then empty, or if `now` has reached `deadline`.
    pub(super) fn select_completions(
        &mut self,
        now: Duration,
        completions: &mut Vec<Completion>,
        is_background: impl Fn(u64) -> bool,
    ) {
        self.deferred_completions
            .extend(completions.extract_if(.., |completion| is_background(completion.token)));
        if !self.is_empty()
            && (completions.is_empty()
                || *self.deadline.get_or_insert(now + DEFERRAL_TIMEOUT) <= now)
        {
            completions.append(&mut self.deferred_completions);
            self.deadline = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use uringlog_io::OpOutput;

    use super::*;

    /// Returns the tokens to dispatch at `now_us`, after `tokens` complete. Odd tokens are background.
    fn select_tokens(
        background_completions: &mut BackgroundCompletions,
        now_us: u64,
        tokens: &[u64],
    ) -> Vec<u64> {
        let build_completion =
            |token: &u64| Completion { token: *token, result: Ok(OpOutput::Done) };
        let mut completions = Vec::from_iter(tokens.iter().map(build_completion));
        let now = Duration::from_micros(now_us);
        background_completions.select_completions(now, &mut completions, |token| token % 2 == 1);
        completions.iter().map(|completion| completion.token).collect()
    }

    #[test]
    fn background_completion_waits_for_an_idle_iteration_or_the_timeout() {
        let mut background_completions = BackgroundCompletions::default();
        assert_eq!(select_tokens(&mut background_completions, 0, &[1]), [1]);
        assert_eq!(select_tokens(&mut background_completions, 10, &[3, 2]), [2]);
        assert_eq!(select_tokens(&mut background_completions, 20, &[5]), [3, 5]);
        assert_eq!(select_tokens(&mut background_completions, 1000, &[7, 4]), [4]);
        assert_eq!(select_tokens(&mut background_completions, 1249, &[6, 9]), [6]);
        assert_eq!(select_tokens(&mut background_completions, 1250, &[8]), [8, 7, 9]);
        assert!(background_completions.is_empty());
    }
}
