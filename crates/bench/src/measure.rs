//! Measurement of throughput, latency and memory inside a contender's process.

use std::time::{Duration, Instant};

use tokio::task::JoinSet;

const WARM_UP_DURATION: Duration = Duration::from_millis(300);
pub const MEASUREMENT_DURATION: Duration = Duration::from_millis(1000);

/// The result of one measurement.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    /// Operations per second.
    pub rate: f64,
    pub p50_micros: f64,
    pub p99_micros: f64,
    /// A case-specific value, such as memory usage, that `Goal::Below` checks.
    pub custom_value: f64,
}

impl Sample {
    pub fn from_count(operation_count: u64, elapsed: Duration) -> Self {
        Self::from_latencies(operation_count, elapsed, Vec::new())
    }

    pub fn from_latencies(
        operation_count: u64,
        elapsed: Duration,
        mut latencies: Vec<Duration>,
    ) -> Self {
        latencies.sort_unstable();
        let get_percentile_micros = |percentile: usize| {
            let latency = latencies.get(latencies.len() * percentile / 100);
            latency.map_or(0.0, |latency| latency.as_secs_f64() * 1e6)
        };
        Self {
            rate: operation_count as f64 / elapsed.as_secs_f64(),
            p50_micros: get_percentile_micros(50),
            p99_micros: get_percentile_micros(99),
            custom_value: 0.0,
        }
    }

    pub fn from_custom_value(custom_value: f64) -> Self {
        Self { custom_value, ..Self::default() }
    }

    /// Prints the sample on a line of its own, for [`Sample::parse`] in the parent process.
    pub fn print(self) {
        println!("\n{} {} {} {}", self.rate, self.p50_micros, self.p99_micros, self.custom_value);
    }

    /// Parses the last line of `output`.
    pub fn parse(output: &str) -> Option<Self> {
        let mut numbers = output.lines().last()?.split(' ').map_while(|field| field.parse().ok());
        Some(Self {
            rate: numbers.next()?,
            p50_micros: numbers.next()?,
            p99_micros: numbers.next()?,
            custom_value: numbers.next()?,
        })
    }
}

/// Times the loop of one sender.
///
/// It measures only one in `stride` operations, so that clock reads do not dominate the cost of
/// a fast operation.
pub struct LoopTimer {
    warm_up_end: Instant,
    deadline: Instant,
    max_operation_count: u64,
    stride: u64,
    call_count: u64,
    /// The number of operations since the warm-up ended.
    operation_count: u64,
    latencies: Vec<Duration>,
    last_clock_read: Instant,
}

impl LoopTimer {
    /// Creates a timer with the default durations and no limit on the number of operations.
    pub fn with_stride(stride: u64) -> Self {
        Self::new(WARM_UP_DURATION, MEASUREMENT_DURATION, u64::MAX, stride)
    }

    pub fn new(
        warm_up_duration: Duration,
        max_duration: Duration,
        max_operation_count: u64,
        stride: u64,
    ) -> Self {
        let last_clock_read = Instant::now();
        let warm_up_end = Instant::now() + warm_up_duration;
        Self {
            warm_up_end,
            deadline: warm_up_end + max_duration,
            max_operation_count,
            stride,
            call_count: 0,
            operation_count: 0,
            latencies: Vec::new(),
            last_clock_read,
        }
    }

    /// Returns false once the deadline or `max_operation_count` is reached. Call it before each
    /// operation.
    #[inline]
    pub fn should_continue(&mut self) -> bool {
        // The measured operation runs between the calls with phase 0 and phase 1.
        let phase = self.call_count % self.stride;
        self.call_count += 1;
        if phase > 1 {
            return true;
        }

        let now = Instant::now();
        if self.last_clock_read >= self.warm_up_end && phase == 1 % self.stride {
            self.latencies.push(now - self.last_clock_read);
            self.operation_count += self.stride;
        }
        self.last_clock_read = now;
        now < self.deadline && self.operation_count < self.max_operation_count
    }

    pub fn repeat_operation(mut self, mut operation: impl FnMut()) -> Self {
        while self.should_continue() {
            operation();
        }
        self
    }
}

/// Combines the timers of concurrent senders into one sample.
pub fn merge_timers(timers: impl IntoIterator<Item = LoopTimer>) -> Sample {
    let timers: Vec<_> = timers.into_iter().collect();
    let elapsed = timers.iter().map(|timer| timer.last_clock_read - timer.warm_up_end).max();
    let operation_count: u64 = timers.iter().map(|timer| timer.operation_count).sum();
    let latencies: Vec<_> = timers.into_iter().flat_map(|timer| timer.latencies).collect();
    Sample::from_latencies(operation_count, elapsed.unwrap(), latencies)
}

pub fn measure_on_threads(thread_count: usize, operation: impl Fn() + Sync) -> Sample {
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..thread_count)
            .map(|_| scope.spawn(|| LoopTimer::with_stride(1).repeat_operation(&operation)))
            .collect();
        merge_timers(threads.into_iter().map(|thread| thread.join().unwrap()))
    })
}

pub async fn measure_on_tasks<F: Future<Output = LoopTimer> + Send + 'static>(
    task_count: usize,
    create_task: impl Fn() -> F,
) -> Sample {
    let tasks: JoinSet<LoopTimer> = (0..task_count).map(|_| create_task()).collect();
    merge_timers(tasks.join_all().await)
}

/// Returns this process's resident anonymous memory (heap and stacks) in MiB.
pub fn read_memory_mib() -> f64 {
    read_process_memory_mib(std::process::id()).unwrap()
}

/// Returns a process's resident anonymous memory in MiB, or `None` if the process has exited.
pub fn read_process_memory_mib(process_id: u32) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process_id}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with("RssAnon:"))?;
    Some(line.split_whitespace().nth(1)?.parse::<f64>().ok()? / 1024.0)
}
