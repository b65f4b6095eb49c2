//! A line on a terminal's stderr that shows how far a long read has come.

use std::io::{IsTerminal, Write};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion_iceberg_changes::{Cursor, FeedStep, Result, Sink, SinkCursor};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use parking_lot::Mutex;

/// A read that ends sooner shows nothing.
const QUIET_START: Duration = Duration::from_secs(1);

pub struct Progress {
    line: Option<Arc<Line>>,
    output_on_terminal: bool,
}

struct Line {
    bar: ProgressBar,
    reasons_to_hide: Mutex<usize>,
}

/// Keeps the line off the terminal until it is dropped.
pub struct Hidden(Arc<Line>);

impl Line {
    fn hide(self: &Arc<Self>) -> Hidden {
        let mut reasons = self.reasons_to_hide.lock();
        *reasons += 1;
        if !self.bar.is_hidden() {
            self.bar.set_draw_target(ProgressDrawTarget::hidden());
            std::io::stderr().write_all(b"\r\x1b[2K").ok();
        }
        Hidden(self.clone())
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        let mut reasons = self.0.reasons_to_hide.lock();
        *reasons -= 1;
        if *reasons == 0 {
            self.0.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
    }
}

impl Progress {
    pub fn new(output_on_terminal: bool) -> Self {
        let line = std::io::stderr().is_terminal().then(|| {
            let template = "{spinner} {human_pos} rows in {elapsed} {wide_msg}";
            let style = ProgressStyle::with_template(template);
            let bar =
                ProgressBar::hidden().with_style(style.unwrap_or(ProgressStyle::default_spinner()));
            let line = Arc::new(Line { bar, reasons_to_hide: Mutex::new(0) });
            let at_first = line.hide();
            std::thread::spawn(move || {
                std::thread::sleep(QUIET_START);
                at_first.0.bar.enable_steady_tick(Duration::from_millis(200));
            });
            line
        });
        Progress { line, output_on_terminal }
    }

    pub fn add_rows(&self, rows: usize) {
        if let Some(line) = &self.line {
            line.bar.inc(rows as u64);
        }
    }

    fn set_status(&self, status: String) {
        if let Some(line) = &self.line {
            line.bar.set_message(status);
        }
    }

    /// Clears the line while the result lives, if the output goes to the terminal too.
    pub fn hide_for_output(&self) -> Option<Hidden> {
        self.line.as_ref().filter(|_| self.output_on_terminal).map(Line::hide)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(line) = &self.line {
            line.bar.finish_and_clear();
        }
    }
}

/// A sink whose work shows in a progress line.
pub struct WithProgress {
    pub sink: Box<dyn Sink>,
    pub progress: Progress,
}

#[async_trait]
impl Sink for WithProgress {
    async fn cursor(&mut self) -> Result<SinkCursor> {
        self.sink.cursor().await
    }

    async fn start(&mut self, schema: &SchemaRef) -> Result<()> {
        self.sink.start(schema).await
    }

    async fn begin(&mut self, step: &FeedStep) -> Result<()> {
        self.progress.set_status(format!("({} steps left)", step.steps_left + 1));
        let _hidden = self.progress.hide_for_output();
        self.sink.begin(step).await
    }

    async fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.progress.add_rows(rows.num_rows());
        let _hidden = self.progress.hide_for_output();
        self.sink.write(rows).await
    }

    async fn commit(&mut self, expected: Option<&Cursor>, next: &Cursor) -> Result<()> {
        let _hidden = self.progress.hide_for_output();
        self.sink.commit(expected, next).await
    }

    async fn abort(&mut self) -> Result<()> {
        self.sink.abort().await
    }

    fn can_abort(&self) -> bool {
        self.sink.can_abort()
    }

    async fn idle(&mut self) -> Result<()> {
        let hidden = self.progress.hide_for_output();
        self.sink.idle().await?;
        drop(hidden);
        self.progress.set_status("(waiting for a commit)".to_owned());
        Ok(())
    }

    async fn close(&mut self, is_complete: bool) -> Result<()> {
        let _hidden = self.progress.hide_for_output();
        self.sink.close(is_complete).await
    }
}
