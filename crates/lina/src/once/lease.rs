//! The lease that allows only one relay to publish at a time, stored as a row of `lina_relays`.
//!
//! The holder renews the lease by writing a new random token. Another relay takes the lease over
//! when the token has not changed for `TAKEOVER_TIMEOUT`, so no clocks are compared. Unlike a
//! session lock, the lease works through a connection pooler and expires when a host freezes.
//! If two relays hold it at the same time, the only effect is duplicate messages.

use std::time::{Duration, Instant};

use super::database_context::DatabaseContext;
use super::sql::Param::{Number, Text};
use super::sql::Session;

pub(super) const RENEW_INTERVAL: Duration = Duration::from_millis(500);
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(3);
/// The token of a lease that has no holder.
const FREE_TOKEN: i64 = 0;

#[derive(Default)]
pub(super) struct Lease {
    /// The token that this relay last read or wrote.
    last_token: Option<ObservedToken>,
    pub(super) is_held: bool,
}

#[derive(Clone, Copy)]
struct ObservedToken {
    value: i64,
    first_seen_at: Instant,
}

impl Lease {
    /// Acquires or renews the lease. Returns true if this relay holds it afterwards.
    pub(super) async fn acquire_or_renew(
        &mut self,
        database: &DatabaseContext,
        session: &mut dyn Session,
    ) -> sqlx::Result<bool> {
        let token = match self.held_token() {
            Some(token) if token.first_seen_at.elapsed() < RENEW_INTERVAL => return Ok(true),
            Some(token) => token,
            None => self.read_token(database, session).await?,
        };

        if self.is_held
            || token.value == FREE_TOKEN
            || token.first_seen_at.elapsed() >= TAKEOVER_TIMEOUT
        {
            // An odd value cannot equal `FREE_TOKEN`.
            let value = rand::random::<i64>() | 1;
            self.is_held = compare_and_swap_token(database, session, token.value, value).await?;
            self.last_token =
                self.is_held.then(|| ObservedToken { value, first_seen_at: Instant::now() });
        }
        Ok(self.is_held)
    }

    /// Renews the lease if the poll that began at `poll_started_at` has lasted `RENEW_INTERVAL`.
    pub(super) async fn renew_if_due(
        &mut self,
        database: &DatabaseContext,
        session: &mut dyn Session,
        poll_started_at: Instant,
    ) -> sqlx::Result<()> {
        if self.is_held && poll_started_at.elapsed() >= RENEW_INTERVAL {
            self.acquire_or_renew(database, session).await?;
        }
        Ok(())
    }

    /// Checks the lease without renewing it, so that a standby relay can take it over. Returns true
    /// if this relay still holds it.
    pub(super) async fn yield_to_standby(
        &mut self,
        database: &DatabaseContext,
        session: &mut dyn Session,
    ) -> sqlx::Result<bool> {
        let previous_value = self.last_token.map(|token| token.value);
        let current_value = self.read_token(database, session).await?.value;
        self.is_held &= previous_value == Some(current_value);
        Ok(self.is_held)
    }

    pub(super) async fn release(
        &mut self,
        database: &DatabaseContext,
        session: &mut dyn Session,
    ) -> sqlx::Result<()> {
        if let Some(token) = self.held_token() {
            compare_and_swap_token(database, session, token.value, FREE_TOKEN).await?;
            *self = Self::default();
        }
        Ok(())
    }

    fn held_token(&self) -> Option<ObservedToken> {
        if self.is_held { self.last_token } else { None }
    }

    /// Reads the token into `last_token`. Inserts a free lease if the row does not exist.
    async fn read_token(
        &mut self,
        database: &DatabaseContext,
        session: &mut dyn Session,
    ) -> sqlx::Result<ObservedToken> {
        let dialect = database.dialect;
        let target = &database.outbox.target;
        let select = dialect
            .build_with_params("SELECT token FROM lina_relays WHERE target = ?", [Text(target)]);
        let stored_value = session.execute(select).await?.first_number();
        if stored_value.is_none() {
            let columns = vec![Text(target), Number(FREE_TOKEN)];
            let insert = dialect.build_insert_ignore("lina_relays (target, token)", columns);
            session.execute(insert).await?;
        }

        let value = stored_value.unwrap_or(FREE_TOKEN);
        let token = match self.last_token {
            Some(token) if token.value == value => token,
            _ => ObservedToken { value, first_seen_at: Instant::now() },
        };
        self.last_token = Some(token);
        Ok(token)
    }
}

/// Returns true if the token was `expected_value` and has been replaced with `new_value`.
async fn compare_and_swap_token(
    database: &DatabaseContext,
    session: &mut dyn Session,
    expected_value: i64,
    new_value: i64,
) -> sqlx::Result<bool> {
    let update = database.dialect.build_with_params(
        "UPDATE lina_relays SET token = ? WHERE target = ? AND token = ?",
        [Number(new_value), Text(&database.outbox.target), Number(expected_value)],
    );
    Ok(session.execute(update).await?.rows_affected == 1)
}
