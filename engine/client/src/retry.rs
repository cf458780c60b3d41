//! The retry loop for blocking requests.

use std::time::{Duration, Instant};

/// The duration and interval of retries.
#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    /// The maximum duration of retries, measured from the first failure. The first attempt is excluded, since a
    /// JoinGroup or a Fetch may block for longer than `timeout` before it fails.
    pub timeout: Duration,
    /// The delay between attempts.
    pub backoff: Duration,
}

impl RetryPolicy {
    /// Calls `attempt` until it succeeds, its error is not retriable, or `timeout` expires.
    ///
    /// Returns the result of the last attempt.
    pub fn run_with_retries<T, E>(
        self,
        is_retriable: impl Fn(&E) -> bool,
        mut attempt: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        let mut first_failure_time = None;
        loop {
            match attempt() {
                Err(error)
                    if is_retriable(&error)
                        && first_failure_time.get_or_insert_with(Instant::now).elapsed()
                            <= self.timeout => {}
                result => return result,
            }
            std::thread::sleep(self.backoff);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RETRY_POLICY: RetryPolicy =
        RetryPolicy { timeout: Duration::from_secs(60), backoff: Duration::ZERO };

    #[test]
    fn retries_stop_at_a_success_or_a_fatal_error() {
        for final_result in [Ok(()), Err("fatal")] {
            let mut attempt_results =
                [Err("transient"), Err("transient"), final_result].into_iter();
            let result = RETRY_POLICY.run_with_retries(
                |error| *error == "transient",
                || attempt_results.next().unwrap(),
            );
            assert_eq!(result, final_result);
        }
    }

    #[test]
    fn timeout_returns_the_last_error() {
        let policy = RetryPolicy { timeout: Duration::from_millis(20), ..RETRY_POLICY };
        let start_time = Instant::now();
        let mut attempt_count = 0_u64;
        let fail_attempt = || {
            attempt_count += 1;
            Err::<(), _>(attempt_count)
        };
        let result = policy.run_with_retries(|_| true, fail_attempt);
        assert_eq!(result, Err(attempt_count));
        assert!(start_time.elapsed() >= policy.timeout);
    }
}
