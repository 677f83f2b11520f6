-- A job's version alone tells whether an agent has staged it as it stands.
alter table jobs drop revised;
