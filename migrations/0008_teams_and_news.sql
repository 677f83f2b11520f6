-- The name of the token that created it.
alter table jobs add team text not null default '';

alter table nodes
    -- The id of its agent's last report.
    add last_report bigint not null default 0,
    -- How many wrong results it has had on the day of its last.
    add wrong_results integer not null default 0,
    add wrong_on date;

-- The latest race of a plan under each set of conditions.
create table verdicts (
    plan_id bytea references plans on delete cascade,
    software text,
    calls text,
    ran_on text not null,
    size bigint not null,
    plan_us double precision not null,
    nccl_us double precision not null,
    won boolean not null,
    -- A server adds the prediction for that size later, if there is one.
    is_priced boolean not null default false,
    predicted_us double precision,
    created_at timestamptz not null,
    primary key (plan_id, software, calls)
);

create index verdicts_to_price on verdicts (plan_id) where not is_priced;

-- A job here need not be in `jobs`, and stays when it has gone from there.
create table savings (
    date date,
    job text,
    team text,
    on_plan bigint not null,
    on_nccl bigint not null,
    gpu_seconds double precision not null,
    primary key (date, job, team)
) with (fillfactor = 70);

-- The plans that a job last said it runs on a node.
create table holdings (
    node text references nodes on delete cascade,
    job text,
    plan_ids bytea[] not null,
    seen_at timestamptz not null,
    primary key (node, job)
) with (fillfactor = 50);

create view held_plans as
    select job, plan_id from job_plans
    union all select job, unnest(plan_ids) from holdings where seen_at > now() - interval '1 minute';

-- Over the life of the database. The counts are floats, so that no sum can overflow.
create table reported (
    on_plan double precision not null,
    on_nccl double precision not null,
    gpu_seconds double precision not null,
    wrong_results bigint not null
);

insert into reported values (0, 0, 0, 0);
