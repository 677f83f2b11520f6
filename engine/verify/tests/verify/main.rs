mod brute_force;
mod faults;
mod mutants;
mod notation;
mod placements;
mod programs;
mod properties;
