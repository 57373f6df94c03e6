//! Keeps every error of a source chain visible to `downcast_ref`.

use std::any::TypeId;
use std::error::Error as StdError;
use std::mem::ManuallyDrop;

use super::failure::FailureError;

type BoxedError = Box<dyn StdError + Send + Sync>;

/// Like `error.into()`, except for `anyhow::Error`, whose own conversion replaces the outermost
/// error with a private type. `Any` cannot detect that case, because `E` may borrow.
#[allow(unsafe_code)]
pub(super) fn into_boxed_error<E: Into<BoxedError>>(error: E) -> BoxedError {
    if typeid::of::<E>() != TypeId::of::<anyhow::Error>() {
        return error.into();
    }
    // SAFETY: the type ids differ only by lifetimes, and `anyhow::Error` has none, so it is `E`.
    // `ManuallyDrop` leaves the copy as the only owner.
    let error: anyhow::Error = unsafe { std::mem::transmute_copy(&ManuallyDrop::new(error)) };
    error.reallocate_into_boxed_dyn_error_without_backtrace()
}

/// Yields `error` and its sources. At a wrapped `Failure` it continues with that failure's cause.
pub(super) fn walk_sources<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref() {
        Some(FailureError(failure)) => Some(failure.cause.as_deref()?),
        None => error.source(),
    })
}
