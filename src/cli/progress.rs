//! A line on a terminal's stderr that shows how far a long read has come.

use std::io::IsTerminal;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// A read that ends sooner shows nothing.
const QUIET_START: Duration = Duration::from_secs(1);

pub struct Progress {
    bar: Option<ProgressBar>,
    output_on_terminal: bool,
}

impl Progress {
    pub fn new(output_on_terminal: bool) -> Self {
        let bar = std::io::stderr().is_terminal().then(|| {
            let template = "{spinner} {human_pos} rows in {elapsed} {wide_msg}";
            let style = ProgressStyle::with_template(template);
            let bar =
                ProgressBar::hidden().with_style(style.unwrap_or(ProgressStyle::default_spinner()));
            let shown = bar.clone();
            std::thread::spawn(move || {
                std::thread::sleep(QUIET_START);
                shown.set_draw_target(ProgressDrawTarget::stderr());
                shown.enable_steady_tick(Duration::from_millis(200));
            });
            bar
        });
        Progress { bar, output_on_terminal }
    }

    pub fn add_rows(&self, rows: usize) {
        if let Some(bar) = &self.bar {
            bar.inc(rows as u64);
        }
    }

    pub fn set_status(&self, status: String) {
        if let Some(bar) = &self.bar {
            bar.set_message(status);
        }
    }

    /// Runs `write` with the line cleared, if it writes to the terminal too.
    pub fn around_output<T>(&self, write: impl FnOnce() -> T) -> T {
        match &self.bar {
            Some(bar) if self.output_on_terminal => bar.suspend(write),
            _ => write(),
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}
