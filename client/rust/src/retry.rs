use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Code, Error};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Repeats a call while the server or its database is away, as during a restart. Gives up
/// `patience` after the first failure. Every call but `run_plan` is safe to repeat.
pub async fn retry<T, Call>(patience: Duration, mut call: impl FnMut() -> Call) -> Result<T, Error>
where
    Call: Future<Output = Result<T, Error>>,
{
    let (mut first_failure, mut pause) = (None, FIRST_PAUSE);
    loop {
        match call().await {
            Err(error) if error.code() == Code::Unavailable => {
                if first_failure.get_or_insert_with(Instant::now).elapsed() + pause > patience {
                    return Err(error);
                }
            }
            ended => return ended,
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
