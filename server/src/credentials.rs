//! Keeps the tokens and the certificate up to date, and warns before the certificate expires.

use std::time::{Duration, Instant, SystemTime};

use tokio::time::sleep;

use crate::Shared;

const LOOK_PAUSE: Duration = Duration::from_secs(1);
const EXPIRY_NOTICE: Duration = Duration::from_secs(14 * 24 * 3600);
const NOTICE_PAUSE: Duration = Duration::from_secs(3600);

impl Shared {
    /// Never returns.
    pub async fn watch_credentials(&self) {
        let mut last_notice = None;
        loop {
            self.tokens.iter().for_each(|tokens| tokens.look_again());
            if let Some(tls) = &self.tls {
                tls.look_again();
                let expiry = tls.now().expiry;
                let left = expiry.duration_since(SystemTime::now()).ok();
                let notice = (expiry, left.is_some());
                let is_due = last_notice.is_none_or(|(last, when): (_, Instant)| {
                    last != notice || when.elapsed() > NOTICE_PAUSE
                });
                if is_due && left.is_none_or(|left| left < EXPIRY_NOTICE) {
                    let date = humantime::format_rfc3339_seconds(expiry);
                    match left {
                        Some(_) => tracing::warn!("the certificate expires at {date}: replace it"),
                        None => tracing::error!(
                            "the certificate expired at {date}, so callers cannot connect: replace it"
                        ),
                    }
                    last_notice = Some((notice, Instant::now()));
                }
            }
            sleep(LOOK_PAUSE).await;
        }
    }
}
