//! One strategy's replay, as the page shows it.

use pagewell::storage::Limits;
use pagewell::{Error, MemoryConfiguration};
use pagewell_trace::{Player, SimDevice, Trace};
use serde::Serialize;

use super::labels::Labels;
use super::map::Moment;
use super::profile::{Profile, sample};

#[derive(Debug, Serialize)]
pub struct Run {
    pub name: String,
    reserved: Vec<u64>,
    peak_live: u64,
    peak_reserved: u64,
    pub peak_spilled: u64,
    storage_calls: u64,
    host_waits: u64,
    pub failed_allocs: u64,
    first_failure: Option<String>,
    /// At the peak of live bytes, and after the event that leaves the most reserved.
    moments: [Moment; 2],
}

impl Run {
    pub fn of(
        name: String,
        trace: &Trace,
        limits: Limits,
        config: MemoryConfiguration,
        profile: &Profile,
        labels: &Labels,
    ) -> Result<Self, Error> {
        let mut device = SimDevice::with_limits(limits);
        let mut player = Player::new(trace, &mut device, config.clone())?;
        let (mut reserved, mut fullest, mut fullest_at) = (Vec::new(), (0, 0), 0);
        let mut peak = 0;
        for at in 0..trace.events().len() {
            player.play_to(at + 1)?;
            let counts = player.memory().storage().counts();
            // One request may reach a new peak, and then release pages.
            let rose = std::mem::replace(&mut peak, counts.peak_bytes_reserved) < peak;
            sample(
                &mut reserved,
                profile.stride,
                at,
                if rose { peak } else { counts.bytes_reserved },
            );
            let now = (counts.bytes_reserved, player.live_bytes());
            if now > fullest {
                (fullest, fullest_at) = (now, at + 1);
            }
        }
        let outcome = player.finish()?;

        // Placement is repeatable, so a new replay can stop where the first found its peak. Each
        // moment needs its own replay, because taking a snapshot refines the manager's estimate of
        // the live peak of several streams, which could change what it does next.
        let mut moment = |at| {
            let mut player = Player::new(trace, &mut device, config.clone())?;
            player.play_to(at).map(|()| Moment::of(&player.memory().snapshot(), at, labels))
        };
        let moments = [moment(profile.peak_at)?, moment(fullest_at)?];
        Ok(Self {
            name,
            reserved,
            peak_live: outcome.peak_live_bytes,
            peak_reserved: outcome.peak_reserved_bytes,
            peak_spilled: outcome.peak_spilled_bytes,
            storage_calls: outcome.storage_calls,
            host_waits: outcome.host_waits,
            failed_allocs: outcome.failed_allocs,
            first_failure: outcome.first_failure.map(|error| error.to_string()),
            moments,
        })
    }
}
