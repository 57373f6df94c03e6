//! The processes and servers under test, and the injection of faults into them.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use lina_testbed::{Database, Proxy, SqlServer, wait_until};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::child_process::ChildProcess;
use crate::cluster::{Cluster, Node};
use crate::fault::{FAULT_WEIGHTS, Fault};
use crate::history::{History, SoakSample};

pub const PRODUCER_COUNT: usize = 2;
pub const CONSUMER_COUNT: usize = 2;
/// The delay between the steps of the fixed fault sequence.
const STEP_DELAY: Duration = Duration::from_secs(1);
const SOAK_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// Longer than every lease and heartbeat timeout.
const LONG_FAULT_MILLIS: u64 = 7000;

/// A 300 MiB tmpfs for [`Fault::FillDisk`]. It is unmounted on drop.
pub struct SmallDisk {
    mount_point: PathBuf,
}

impl SmallDisk {
    /// Creates `directory` and mounts the tmpfs on it. Returns `None` if mounting is not permitted.
    pub fn mount(directory: &Path) -> Option<Self> {
        std::fs::create_dir(directory).unwrap();
        let output = Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=300m", "lina-torture"])
            .arg(directory)
            .output()
            .ok()?;
        output.status.success().then(|| Self { mount_point: directory.into() })
    }

    fn fill(&self) {
        let mut filler_file = self.truncate_filler_file();
        while filler_file.write_all(&[1; 1 << 16]).is_ok() {}
    }

    fn truncate_filler_file(&self) -> File {
        File::create(self.mount_point.join("filler")).unwrap()
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.mount_point).status();
    }
}

/// A fault that has started and has not ended.
struct ActiveFault {
    fault: Fault,
    selector: usize,
    ends_at: Instant,
}

pub struct Environment {
    /// `PRODUCER_COUNT` producers, followed by `CONSUMER_COUNT` consumers.
    pub processes: Vec<ChildProcess>,
    pub cluster: Cluster,
    pub database_server: Arc<SqlServer>,
    pub database_proxy: Proxy,
    pub disk: Option<SmallDisk>,
}

impl Environment {
    /// Injects two faults that a short random schedule may miss, and returns them for the history.
    pub fn inject_fixed_faults(&mut self, database: &Database) -> Vec<Fault> {
        // Kill the consumers while they have messages in flight.
        wait_for_new_effects(database);
        self.database_proxy.set_stalled(true);
        std::thread::sleep(STEP_DELAY);
        for consumer in &mut self.processes[PRODUCER_COUNT..] {
            consumer.restart();
        }
        self.database_proxy.set_stalled(false);
        let mut faults = vec![Fault::KillConsumer; CONSUMER_COUNT];

        // Close the broker connections while sends and acks are in transit. Deliveries accumulate
        // in the consumers while the database is stalled. They are committed after the broker
        // proxies have stalled, so their acks never reach the broker.
        wait_for_new_effects(database);
        let proxies: Vec<_> = self.cluster.nodes.iter().flat_map(|node| &node.proxies).collect();
        self.database_proxy.set_stalled(true);
        std::thread::sleep(STEP_DELAY);
        for proxy in &proxies {
            proxy.set_stalled(true);
        }
        self.database_proxy.set_stalled(false);
        std::thread::sleep(2 * STEP_DELAY);
        for proxy in &proxies {
            proxy.disconnect_all();
            proxy.set_stalled(false);
        }
        if !proxies.is_empty() {
            faults.push(Fault::DisconnectBroker);
        }
        faults
    }

    /// Injects faults chosen by `seed` for `duration`, and writes a line to `fault_log` for each.
    pub fn inject_random_faults(
        &mut self,
        seed: u64,
        duration: Duration,
        history: &mut History,
        fault_log: &mut impl Write,
    ) {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut active_faults: Vec<ActiveFault> = Vec::new();
        let started = Instant::now();
        while started.elapsed() < duration {
            std::thread::sleep(Duration::from_millis(rng.random_range(100..1200)));
            for expired in active_faults.extract_if(.., |active| active.ends_at <= Instant::now()) {
                self.end_fault(&expired);
            }
            let usage_samples = self.processes.iter().filter_map(ChildProcess::read_usage);
            history.usage_samples.extend(usage_samples);

            let (fault, _) =
                *FAULT_WEIGHTS.choose_weighted(&mut rng, |(_, weight)| *weight).unwrap();
            // A failover needs a long stall, because clients detect it by a heartbeat timeout.
            let is_long = rng.random_ratio(1, 6) || fault == Fault::Failover;
            let selector = rng.random_range(0..12);
            let fault_millis = if is_long { LONG_FAULT_MILLIS } else { rng.random_range(50..1500) };

            let timestamp = UNIX_EPOCH.elapsed().unwrap();
            writeln!(fault_log, "{timestamp:?} {fault:?} {selector} {fault_millis}").unwrap();
            if self.start_fault(fault, selector) {
                history.faults.push(fault);
                let ends_at = Instant::now() + Duration::from_millis(fault_millis);
                active_faults.push(ActiveFault { fault, selector, ends_at });
            }
        }

        for active in &active_faults {
            self.end_fault(active);
        }
    }

    /// Samples resource usage for `duration`. Disk usage is the size of `directory`.
    pub fn run_soak(&self, duration: Duration, directory: &Path, history: &mut History) {
        let started = Instant::now();
        while started.elapsed() < duration {
            std::thread::sleep(SOAK_SAMPLE_INTERVAL);
            let samples: Vec<_> =
                self.processes.iter().filter_map(ChildProcess::read_usage).collect();
            history.soak_samples.push(SoakSample {
                memory_mib: samples.iter().map(|usage| usage.memory_mib).sum(),
                descriptor_count: samples.iter().map(|usage| usage.descriptor_count).sum(),
                disk_mib: measure_directory_mib(directory),
            });
            history.usage_samples.extend(samples);
        }
    }

    /// Starts `fault` on the process, node or proxy that the random `selector` determines.
    /// Returns false if the environment has no component that the fault applies to.
    fn start_fault(&mut self, fault: Fault, selector: usize) -> bool {
        match fault {
            Fault::KillProducer => self.processes[selector % PRODUCER_COUNT].restart(),
            Fault::KillConsumer => {
                self.processes[PRODUCER_COUNT + selector % CONSUMER_COUNT].restart();
            }
            Fault::SuspendProcess => self.select_process(selector).suspend(),
            Fault::FillDisk => {
                let Some(disk) = &self.disk else { return false };
                for process in &self.processes {
                    process.history.lock().was_disk_filled = true;
                }
                disk.fill();
            }
            Fault::KillBroker => {
                let Some(node) = self.select_node(selector) else { return false };
                node.restart();
            }
            Fault::DisconnectBroker => {
                let Some(proxies) = self.select_proxies(selector) else { return false };
                proxies.iter().for_each(Proxy::disconnect_all);
            }
            Fault::BlackholeBroker => {
                let Some(proxies) = self.select_proxies(selector) else { return false };
                proxies.iter().for_each(Proxy::blackhole_connections);
            }
            Fault::Failover => {
                let Some(proxy) = self.select_proxy(selector) else { return false };
                proxy.set_stalled(true);
            }
            Fault::KillDatabase => self.database_server.restart(),
            Fault::DisconnectDatabase => self.database_proxy.disconnect_all(),
            Fault::KillEtcd => {
                let Some(etcd) = &self.cluster.etcd else { return false };
                etcd.restart();
            }
            Fault::RingChange => return false,
        }
        true
    }

    fn end_fault(&self, active: &ActiveFault) {
        match active.fault {
            Fault::SuspendProcess => self.select_process(active.selector).resume(),
            Fault::FillDisk => {
                self.disk.as_ref().unwrap().truncate_filler_file();
            }
            Fault::Failover => self.select_proxy(active.selector).unwrap().set_stalled(false),
            // The other faults are instantaneous.
            _ => {}
        }
    }

    fn select_process(&self, selector: usize) -> &ChildProcess {
        &self.processes[selector % self.processes.len()]
    }

    /// Returns `None` for the embedded queue, which has no nodes.
    fn select_node(&self, selector: usize) -> Option<&Node> {
        let index = selector.checked_rem(self.cluster.nodes.len())?;
        Some(&self.cluster.nodes[index])
    }

    /// Returns the proxies of the selected node, or `None` if there are none.
    fn select_proxies(&self, selector: usize) -> Option<&[Proxy]> {
        let proxies = &self.select_node(selector)?.proxies;
        if proxies.is_empty() { None } else { Some(proxies) }
    }

    fn select_proxy(&self, selector: usize) -> Option<&Proxy> {
        // `selector % 3` selects a ring's node, so the quotient selects the proxy independently.
        Some(&self.select_proxies(selector)?[selector / 3 % 2])
    }
}

/// Waits until the consumers commit another effect, and then for `STEP_DELAY`.
fn wait_for_new_effects(database: &Database) {
    let initial_count = database.count_rows("effects");
    wait_until("a new effect is committed", || database.count_rows("effects") > initial_count);
    std::thread::sleep(STEP_DELAY);
}

fn measure_directory_mib(directory: &Path) -> u64 {
    let output = Command::new("du").arg("-sm").arg(directory).output().unwrap();
    String::from_utf8_lossy(&output.stdout).split('\t').next().unwrap().parse().unwrap()
}
