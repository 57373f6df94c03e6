//! A progress bar on stderr, shown only on a terminal and only after `DISPLAY_DELAY`.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

const DISPLAY_DELAY: Duration = Duration::from_millis(700);

pub struct Progress {
    bar: ProgressBar,
    /// `None` once the bar is shown, or if it never will be.
    show_at: Option<Instant>,
}

impl Progress {
    /// If `total` is `None`, the bar shows only a count and a rate.
    pub fn new(activity: &'static str, total: Option<u64>) -> Self {
        let template = match total {
            Some(_) => "{msg} {wide_bar} {human_pos}/{human_len}, {eta} remaining",
            None => "{spinner} {msg} {human_pos} messages, {per_sec:0}",
        };
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::hidden());
        Self {
            bar: bar.with_style(style).with_message(activity),
            show_at: Some(Instant::now() + DISPLAY_DELAY),
        }
    }

    /// For a subcommand that prints to stdout. A bar on the same terminal would corrupt its output.
    pub fn hide_if_stdout_is_terminal(mut self) -> Self {
        if std::io::stdout().is_terminal() {
            self.show_at = None;
        }
        self
    }

    pub fn set_position(&mut self, position: u64) {
        if self.show_at.take_if(|show_at| *show_at <= Instant::now()).is_some() {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.bar.set_position(position);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
