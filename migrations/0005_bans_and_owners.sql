-- Marks name a program on its wiring, at every size and numbering. Older rows get theirs when they
-- are needed.
alter table plans
    add marks bigint[],
    -- False once a newer engine finds that the plan's runtime would not run it.
    add usable boolean not null default true,
    -- Lower is better. Older rows get theirs when they are priced again.
    add score bigint,
    -- Set for a copy in another numbering, which its entry never serves.
    add copy_of bytea references plans on delete cascade;
create index plans_by_original on plans (copy_of);
create index plans_by_marks on plans using gin (marks);

alter table bans
    add marks bigint[],
    -- False for a plan that an earlier ban kept out.
    add was_stored boolean not null default true;
create index bans_by_marks on bans using gin (marks);

alter table entries
    -- Whose share of the queue the work takes.
    add caller bigint not null default 0,
    -- Failed searches since the last quick stage.
    add failures integer not null default 0;

-- The agent that holds the name. Empty for one that does not say.
alter table nodes
    add agent text not null default '',
    add host text not null default '';

-- A job's plans can now be withdrawn, which rewrites `fixed` and gives it a new version.
alter table jobs
    add version text not null default gen_random_uuid()::text,
    add revised boolean not null default false;

create table engine_faults (count bigint not null);
insert into engine_faults values (0);

-- When a worker that makes first plans last said that it lives.
create table quick_workers (
    engine_version integer primary key,
    seen_at timestamptz not null
);

-- Each probe inserts a row that takes a page of its own, and rolls back. A full disk fails that.
create table probes (filler text not null) with (fillfactor = 10);
