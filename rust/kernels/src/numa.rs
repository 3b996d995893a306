//! NUMA: keeps each thread on one node, and the weights that it multiplies in that node's memory.

use std::ops::Range;
use std::{io, thread};

use crate::Buffer;
use crate::buffer::HUGE_PAGE;

/// The smallest page of any system.
const PAGE: usize = 4096;

/// The nodes that a pool runs on. Each has consecutive threads, and so a consecutive share of the
/// tasks of every job.
#[derive(Clone, Debug)]
pub struct Nodes {
    /// The CPUs of each node.
    cpus: Vec<Vec<usize>>,
    /// The node of each thread.
    of_thread: Vec<usize>,
}

impl Nodes {
    /// Spreads `threads` over nodes that have these CPUs, in proportion to their numbers.
    pub fn new(cpus: Vec<Vec<usize>>, threads: usize) -> Self {
        let nodes = cpus.iter().enumerate();
        let of_cpu: Vec<_> = nodes.flat_map(|(node, cpus)| vec![node; cpus.len()]).collect();
        let of_thread = (0..threads).map(|thread| of_cpu[thread * of_cpu.len() / threads]);
        Self { of_thread: of_thread.collect(), cpus }
    }

    pub(crate) fn threads(&self) -> usize {
        self.of_thread.len()
    }

    /// Keeps the calling thread on the node of the pool's `thread`.
    pub(crate) fn bind(&self, thread: usize) -> io::Result<()> {
        set_affinity(&self.cpus[self.of_thread[thread]])
    }

    /// The part of a job's weights that the threads of a node begin with.
    fn share(&self, node: usize, bytes: &Range<usize>) -> Range<usize> {
        let boundary = |node: usize| {
            let threads_before = self.of_thread.partition_point(|&other| other < node);
            bytes.start + bytes.len() * threads_before / self.threads()
        };
        boundary(node)..boundary(node + 1)
    }

    /// Divides each region of an untouched `arena` among the nodes. The system puts a page on the
    /// node of the thread that first writes it, so a thread on each node writes that node's shares.
    pub(crate) fn place(
        &self,
        arena: &mut Buffer<u8>,
        regions: impl Iterator<Item = Range<usize>>,
    ) -> io::Result<()> {
        let mut shares = Vec::new();
        for region in regions {
            shares.extend((0..self.cpus.len()).map(|node| (node, self.share(node, &region))));
        }
        // A huge page lies on one node, so only those that fit within a share are allowed.
        let base = arena.as_ptr().addr();
        for (_, share) in &shares {
            let start = (base + share.start).next_multiple_of(HUGE_PAGE);
            let end = (base + share.end) / HUGE_PAGE * HUGE_PAGE;
            if start < end {
                arena.use_huge_pages(start - base..end - base);
            }
        }
        let mut of_node: Vec<Vec<&mut [u8]>> = self.cpus.iter().map(|_| Vec::new()).collect();
        let (mut rest, mut done) = (&mut arena[..], 0);
        for (node, share) in shares {
            let end = share.end.next_multiple_of(PAGE).min(done + rest.len());
            of_node[node].extend(rest.split_off_mut(..end - done));
            done = end;
        }
        thread::scope(|scope| {
            let spawn = |(cpus, shares): (&Vec<usize>, Vec<_>)| {
                let cpus = cpus.clone();
                thread::Builder::new().spawn_scoped(scope, move || first_touch(&cpus, shares))
            };
            let writers: io::Result<Vec<_>> = self.cpus.iter().zip(of_node).map(spawn).collect();
            writers?.into_iter().try_for_each(|writer| writer.join().expect("it doesn't panic"))
        })
    }
}

fn first_touch(cpus: &[usize], shares: Vec<&mut [u8]>) -> io::Result<()> {
    set_affinity(cpus)?;
    shares.into_iter().flat_map(|share| share.chunks_mut(PAGE)).for_each(|page| page[0] = 0);
    Ok(())
}

#[cfg(target_os = "linux")]
fn set_affinity(cpus: &[usize]) -> io::Result<()> {
    use rustix::thread::{CpuSet, sched_setaffinity};
    let mut set = CpuSet::new();
    cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| set.set(cpu));
    Ok(sched_setaffinity(None, &set)?)
}

#[cfg(not(target_os = "linux"))]
fn set_affinity(_cpus: &[usize]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_and_weights_are_divided_in_proportion_to_the_cpus() {
        let nodes = Nodes::new(vec![vec![0, 1, 2, 3], vec![4, 5], vec![6, 7]], 4);
        assert_eq!(nodes.of_thread, [0, 0, 1, 2]);
        let shares = [0, 1, 2].map(|node| nodes.share(node, &(1000..1400)));
        assert_eq!(shares, [1000..1200, 1200..1300, 1300..1400]);

        let lone = Nodes::new(vec![vec![0], vec![1]], 1);
        assert_eq!([0, 1].map(|node| lone.share(node, &(0..10))), [0..10, 10..10]);
    }
}
