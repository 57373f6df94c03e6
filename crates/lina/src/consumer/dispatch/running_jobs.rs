//! Counts the jobs that have started and not ended.

#[derive(Default)]
pub(super) struct RunningJobs {
    /// The jobs that count against the concurrency.
    handler_job_count: usize,
    /// The jobs that only wait for the broker to confirm a dead letter.
    dead_letter_job_count: usize,
    /// True while a handler runs a message that may have crashed the process.
    has_suspect: bool,
}

impl RunningJobs {
    pub(super) fn total_count(&self) -> usize {
        self.handler_job_count + self.dead_letter_job_count
    }

    pub(super) fn handler_job_count(&self) -> usize {
        self.handler_job_count
    }

    pub(super) fn dead_letter_job_count(&self) -> usize {
        self.dead_letter_job_count
    }

    pub(super) fn has_suspect(&self) -> bool {
        self.has_suspect
    }

    /// Every job starts as a handler job.
    pub(super) fn add_job(&mut self) {
        self.handler_job_count += 1;
    }

    /// Records that the only handler job contains a suspect.
    pub(super) fn mark_suspect_running(&mut self) {
        self.has_suspect = true;
    }

    pub(super) fn end_handler_job(&mut self) {
        self.handler_job_count -= 1;
        // A delivery at the delivery limit briefly counts as a handler job, even beside a suspect.
        if self.handler_job_count == 0 {
            self.has_suspect = false;
        }
    }

    /// Converts a handler job to a dead-letter job.
    pub(super) fn start_dead_lettering(&mut self) {
        self.end_handler_job();
        self.dead_letter_job_count += 1;
    }

    pub(super) fn end_dead_letter_job(&mut self) {
        self.dead_letter_job_count -= 1;
    }
}
