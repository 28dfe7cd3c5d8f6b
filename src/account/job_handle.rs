//! The owner's side of a job: it receives the job's updates and controls it. Dropping it cancels the job.

use std::rc::Rc;
use std::time::Duration;

use super::inbox::{Inbox, JobUpdate};
use super::task::{Account, Submission};
use crate::schedule::{
    EnqueuedJob, GeneratedKey, JobError, JobOutcome, JobStats, LostAttempts, SuspendPolicy, SuspendedJob, Time,
};

/// A job in an account's scheduler. Each method is the `Scheduler` method of the same name, and does nothing once the
/// job has ended.
pub struct JobHandle {
    account: Rc<Account>,
    pub job: EnqueuedJob,
    inbox: Rc<Inbox>,
}

impl JobHandle {
    pub fn enqueue(account: &Rc<Account>, submission: Submission) -> Self {
        let inbox = Rc::<Inbox>::default();
        Self { account: account.clone(), job: account.enqueue_job(submission, inbox.clone()), inbox }
    }

    /// The next update. It is cancel-safe.
    pub async fn receive_update(&self) -> JobUpdate {
        self.inbox.receive().await
    }

    /// Waits for the outcome of a job that is not suspended. It is cancel-safe.
    pub async fn wait_for_outcome(&self) -> JobOutcome {
        loop {
            if let JobUpdate::Finished(outcome) = self.receive_update().await {
                return outcome;
            }
        }
    }

    pub fn get_stats(&self) -> Option<JobStats> {
        self.account.get_job_stats(self.job.id)
    }

    pub fn unblock(&self) {
        self.account.update(|scheduler, now| scheduler.unblock_job(now, self.job.id));
    }

    pub fn inherit_attempts(&self, key: Option<GeneratedKey>, lost_attempts: Option<LostAttempts>) {
        self.account.update(|scheduler, now| scheduler.inherit_attempts(now, self.job.id, key, lost_attempts));
    }

    pub fn extend(&self, start_by: Time) {
        self.account.update(|scheduler, now| scheduler.extend_job(now, self.job.id, start_by));
    }

    pub fn postpone_deadline(&self, arrived: Time, max_wait: Duration) {
        self.account.update(|scheduler, now| scheduler.postpone_job_deadline(now, self.job.id, arrived, max_wait));
    }

    pub fn get_deadline_error(&self) -> Option<JobError> {
        self.account.update(|scheduler, now| scheduler.get_deadline_error(now, self.job.id))
    }

    pub fn suspend(&self) -> Option<SuspendedJob> {
        self.account.update(|scheduler, now| scheduler.suspend_job(now, self.job.id))
    }

    pub fn resume(&self, policy: SuspendPolicy) {
        self.inbox.clear_suspension();
        self.account.update(|scheduler, now| scheduler.resume_job(now, self.job.id, policy));
    }

    /// An attempt that is still connecting is not written. The outcome still arrives.
    pub fn cancel(&self) {
        self.account.cancel_job(self.job.id);
    }
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        self.cancel();
    }
}
