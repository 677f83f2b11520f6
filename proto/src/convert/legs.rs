use collsynth_model::{Leg, Legs, Move, Slot};

use super::{Invalid, WireEnum, check_columns};
use crate::v1;

impl From<&Legs> for v1::Legs {
    fn from(legs: &Legs) -> Self {
        let team =
            |ranks: &Vec<_>| v1::Team { ranks: ranks.iter().map(|&rank| rank as u32).collect() };
        let leg = |leg: &Leg| v1::Leg {
            on_network: leg.on_network,
            collective: leg.collective.map_or(0, WireEnum::to_wire),
            stream: leg.stream.into(),
            after: leg.after.clone(),
            steps: leg.steps.iter().map(|moves| v1::Moves::of(moves)).collect(),
        };
        let (teams, list) = (legs.teams.iter().map(team), legs.list.iter().map(leg));
        Self {
            lanes: legs.lanes,
            pass_bytes: legs.pass_bytes,
            teams: teams.collect(),
            list: list.collect(),
        }
    }
}

impl TryFrom<v1::Legs> for Legs {
    type Error = Invalid;

    fn try_from(message: v1::Legs) -> Result<Self, Invalid> {
        let team = |team: v1::Team| team.ranks.into_iter().map(|rank| rank as usize).collect();
        let leg = |v1::Leg { on_network, collective, stream, after, steps }| {
            let collective =
                (collective != 0).then(|| WireEnum::from_wire(collective)).transpose()?;
            let steps = steps.into_iter().map(v1::Moves::into_list).collect::<Result<_, _>>()?;
            Ok(Leg {
                on_network,
                collective,
                stream: stream.min(u8::MAX.into()) as u8,
                after,
                steps,
            })
        };
        Ok(Self {
            lanes: message.lanes,
            pass_bytes: message.pass_bytes,
            teams: message.teams.into_iter().map(team).collect(),
            list: message.list.into_iter().map(leg).collect::<Result<_, _>>()?,
        })
    }
}

impl v1::Moves {
    fn of(moves: &[Move]) -> Self {
        let column = |field: fn(&Move) -> u32| moves.iter().map(field).collect();
        let slots = |slots: &mut dyn Iterator<Item = Option<Slot>>| {
            let row = |slot: Slot| (slot.buffer.to_wire(), slot.index);
            let (buffers, indices) = slots.map(|slot| slot.map(row).unwrap_or_default()).unzip();
            Some(v1::Slots { buffers, indices })
        };
        let adds = moves.iter().any(|one| one.addend.is_some());
        Self {
            from_teams: column(|one| one.from),
            to_teams: column(|one| one.to),
            counts: column(|one| one.count),
            sources: slots(&mut moves.iter().map(|one| Some(one.source))),
            destinations: slots(&mut moves.iter().map(|one| Some(one.destination))),
            addends: slots(&mut moves.iter().map(|one| one.addend)).filter(|_| adds),
        }
    }

    fn into_list(self) -> Result<Vec<Move>, Invalid> {
        let (sources, destinations) =
            (self.sources.unwrap_or_default(), self.destinations.unwrap_or_default());
        let rows = self.counts.len();
        check_columns("moves", rows, &[self.from_teams.len(), self.to_teams.len()])?;
        for slots in [&sources, &destinations].into_iter().chain(&self.addends) {
            check_columns("moves", rows, &[slots.buffers.len(), slots.indices.len()])?;
        }
        let one = |row: usize| {
            let slot = |slots: &v1::Slots| {
                Ok(Slot {
                    buffer: WireEnum::from_wire(slots.buffers[row])?,
                    index: slots.indices[row],
                })
            };
            let addends = self.addends.as_ref().filter(|slots| slots.buffers[row] != 0);
            Ok(Move {
                from: self.from_teams[row],
                source: slot(&sources)?,
                to: self.to_teams[row],
                destination: slot(&destinations)?,
                count: self.counts[row],
                addend: addends.map(slot).transpose()?,
            })
        };
        let mut moves = Vec::with_capacity(rows);
        (0..rows).try_for_each(|row| one(row).map(|one| moves.push(one)))?;
        Ok(moves)
    }
}
