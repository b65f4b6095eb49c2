//! Hands unpacked pages to the `parquet` crate's decoders.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};

#[derive(Clone)]
pub(super) enum Queued {
    /// A dictionary, or a data page that holds whole rows.
    Whole { page: Page, rows: usize },
    /// A data page whose last row may go on in the next one.
    Open { page: Page, continues_row: bool },
    /// Rows that the decoder will skip, and whose pages were left out.
    Gap { rows: usize },
}

/// The next pages of one column chunk. Clones share them.
#[derive(Clone, Default)]
pub(super) struct PageQueue(Arc<Mutex<VecDeque<Queued>>>);

impl PageQueue {
    pub fn push(&self, page: Queued) {
        self.0.lock().push_back(page);
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

impl Iterator for PageQueue {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

impl PageReader for PageQueue {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        match self.0.lock().pop_front() {
            None => Ok(None),
            Some(Queued::Whole { page, .. } | Queued::Open { page, .. }) => Ok(Some(page)),
            Some(Queued::Gap { .. }) => {
                Err(ParquetError::General("a page holds fewer rows than it should".to_owned()))
            }
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        Ok(self.0.lock().front().map(|next| {
            let (num_rows, is_dict) = match next {
                Queued::Whole { page, rows } => (Some(*rows), page.is_dictionary_page()),
                Queued::Open { .. } => (None, false),
                Queued::Gap { rows } => (Some(*rows), false),
            };
            PageMetadata { num_rows, num_levels: None, is_dict }
        }))
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.0.lock().pop_front();
        Ok(())
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        Ok(!matches!(self.0.lock().front(), Some(Queued::Open { continues_row: true, .. })))
    }
}
